"""What a user would build instead: the official Python SDK on Lambda, with boto3."""
