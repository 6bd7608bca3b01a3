"""What a step optimises."""
