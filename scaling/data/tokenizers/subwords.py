"""BPE (Sennrich et al., 2016) and unigram (Kudo, 2018), trained by SentencePiece so that no text is lost."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import sentencepiece as spm

from scaling.data.tokenizers.sentence_piece import SentencePiece

RESERVED_PIECES = 256 + 2  # the bytes, <unk> and </s>
LONGEST_SENTENCE = 16_384  # BPE training aborts on a word of more than 65,535 characters
UNIGRAM_THREADS = 16  # each sums its own share of the counts, so their number changes the scores


def train_bpe(documents: Iterable[str], vocab_size: int) -> SentencePiece:
    return _train("bpe", list(documents), vocab_size, threads=os.cpu_count() or 1)


def train_unigram(documents: Iterable[str], vocab_size: int) -> SentencePiece:
    return _train("unigram", list(documents), vocab_size, threads=UNIGRAM_THREADS)


def _train(model_type: str, documents: Sequence[str], vocab_size: int, threads: int) -> SentencePiece:
    model = io.BytesIO()
    spm.SentencePieceTrainer.Train(
        sentence_iterator=iter(_sentences(documents, alphabet_size=(vocab_size - RESERVED_PIECES) * 3 // 4)),
        model_writer=model,
        model_type=model_type,
        vocab_size=vocab_size,
        hard_vocab_limit=False,  # so that a shortfall can be explained
        split_digits=True,
        bos_id=-1,
        eos_id=1,
        num_threads=threads,
        minloglevel=2,
        # The default of each of these loses text.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * LONGEST_SENTENCE,
    )
    return SentencePiece(model.getvalue())


def _sentences(documents: Sequence[str], alphabet_size: int) -> list[str]:
    """The text in short stretches of its commonest characters.

    SentencePiece fails if the alphabet outgrows the vocabulary. Characters left out are spelled in bytes.
    """
    counts: Counter[str] = Counter()
    for text in documents:
        counts.update(text)
    alphabet = re.escape("".join(character for character, _ in counts.most_common(alphabet_size)))
    stretch = re.compile(f"[{alphabet}]{{1,{LONGEST_SENTENCE}}}")
    return [sentence for text in documents for sentence in stretch.findall(text)]
