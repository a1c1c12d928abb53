"""`preview`: one batch as a page or a picture."""
