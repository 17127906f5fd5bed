"""`s3://`, `gs://` and `az://`. Each source is mirrored in a folder that the catalog reads."""
