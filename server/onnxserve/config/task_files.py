"""The files that exporters leave beside a model, which say how it takes text or pictures."""

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
ARCHITECTURE_FILE = "config.json"
CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")

MODULES_FILE = "modules.json"
POOLING_FILE = "1_Pooling/config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
# Early releases of sentence-transformers named it for the architecture.
ENCODER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
DENSE_WEIGHTS_FILE = "model.safetensors"
_DENSE_FILES = tuple(
    f"{folder}/{name}"
    for folder in DENSE_FOLDERS
    for name in (ARCHITECTURE_FILE, DENSE_WEIGHTS_FILE)
)
# What sentence-transformers adds to a model of transformers, and most exports leave out.
SENTENCE_FILES = (MODULES_FILE, *ENCODER_FILES, PROMPTS_FILE, POOLING_FILE, *_DENSE_FILES)

TEXT_FILES = (
    *(TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, ARCHITECTURE_FILE),
    *SENTENCE_FILES,
    *CHAT_TEMPLATE_FILES,
)

PROCESSOR_FILE = "preprocessor_config.json"
IMAGE_FILES = (PROCESSOR_FILE, ARCHITECTURE_FILE)
TIMM_SECTION = "pretrained_cfg"  # Of its config.json.

# Where a model's private copy has them.
COPIED_TASK_FOLDER = ".task"
