"""The names that a checkpoint's weights have in each format, and that of its folder of chat templates."""

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TORCH_SINGLE, TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
MANIFEST, ORBAX_FOLDER = "jaxserve.json", "orbax"
NAMED_TEMPLATES = "additional_chat_templates"
