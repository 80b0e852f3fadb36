"""What follows the model in a step: sampling, verifying drafts and proposing new ones."""
