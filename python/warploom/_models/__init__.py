"""What `accelerate` puts into Hugging Face models."""
