"""The copy of its parent's tokenizer that the run of a later stage keeps."""

from pathlib import Path

from etils import epath

from scaling.config import digest
from scaling.data.chat import TEMPLATE_FILE
from scaling.data.run_codec import RunCodec
from scaling.data.store import TOKENIZER
from scaling.data.tokenizers import load_tokenizer
from scaling.files import cache_folder, in_bucket, names_in, write_atomically
from scaling.model.language_model import TextCodec


def save_codec(files: dict[str, bytes], folder: epath.Path) -> None:
    for name, content in files.items():
        write_atomically(folder / name, content)


def open_codec(folder: epath.Path) -> TextCodec:
    if not (folder / "config.json").exists():
        return RunCodec(load_tokenizer(folder / TOKENIZER), (folder / TEMPLATE_FILE).exists())
    from scaling.model.huggingface_model import open_huggingface_codec  # the hub's client is slow to import

    if in_bucket(folder):  # `transformers` reads only disks
        files = {name: (folder / name).read_bytes() for name in names_in(folder)}
        save_codec(files, folder := cache_folder() / "tokenizers" / digest(str(folder)))
    return open_huggingface_codec(Path(folder))
