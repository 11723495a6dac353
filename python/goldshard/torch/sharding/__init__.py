"""`check_sharding`: whether the user's sharded code computes what the dense code does."""
