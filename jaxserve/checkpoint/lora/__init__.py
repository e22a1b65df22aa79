"""LoRA adapters, and PEFT's format for them."""
