"""A log in an S3 bucket. Conditional puts keep it from forking, and object lock keeps it from being erased."""
