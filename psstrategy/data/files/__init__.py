"""What all file formats share: listing, storage access and schemas; and Parquet."""
