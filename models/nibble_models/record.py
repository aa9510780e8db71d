"""Which files of a folder are an export's, by the record in it."""

from pathlib import Path, PurePath

from .checksum import checksum
from .config import Config
from .errors import ModelError
from .folder import GENAI_FILE, GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE, read_record
from .tokenizer import TOKENIZER_FILES

# Each file's checksum as it was written, by name. None for one that cannot hold a user's edits.
Files = dict[str, str | None]

_PATTERNS = (GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE, GENAI_FILE, *TOKENIZER_FILES)
# What a record without a list stands for. The empty checksum matches nothing, so such a file counts as edited.
_UNLISTED: Files = {
    **dict.fromkeys((GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE)),
    **dict.fromkeys((GENAI_FILE, "tokenizer.json", "tokenizer_config.json"), ""),
    **dict.fromkeys(("chat_template.jinja", "special_tokens_map.json"), ""),
}


def list_files(folder: Path) -> Files:
    """Of a new export, for its record. The checksum of the weights is in the graphs."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name: None if name == WEIGHTS_FILE else checksum(folder / name) for name in names}


def recorded_files(folder: Path) -> Files:
    """Those that an export wrote into `folder`, but for the record itself. Raises if there is no valid record."""
    record = read_record(folder)
    if not record.has("files"):
        record.count("bits")  # Every record has it, so a stray file of this name claims nothing.
        return _UNLISTED
    return _checked(record.section("files"))


def _checked(files: Config) -> Files:
    for name in files.values:
        path = PurePath(name)
        if not any(path.match(pattern) and len(path.parts) == len(PurePath(pattern).parts) for pattern in _PATTERNS):
            raise ModelError(f"{RECORD_FILE} in {files.path.parent} lists {name}, which no export has")
    return files.values
