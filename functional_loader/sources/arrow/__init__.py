"""What the readers of tables share: Parquet, Arrow, CSV and tables in memory."""
