"""S3, GCS and Azure, and what they share."""
