"""The files beside a Hugging Face model that say how it takes text."""

TOKENIZER_FILE = "tokenizer.json"
TEXT_FILES = (
    *(TOKENIZER_FILE, "tokenizer_config.json", "config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
)
# Where a model's private copy has them.
COPIED_TEXT_FOLDER = ".text"
