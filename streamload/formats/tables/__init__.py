"""Delta and Iceberg tables. Their own libraries tell the live files and the schema, and we read the Parquet."""
