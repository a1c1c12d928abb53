"""What the readers of Arrow and Parquet share."""
