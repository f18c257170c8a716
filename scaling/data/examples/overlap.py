"""How like their references replies are. Each score is between 0 and 1."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean

ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


class _Words:
    """On ASCII this is rouge-score's own tokenizer, which drops every other letter."""

    def tokenize(self, text: str) -> list[str]:
        kept = (letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in text.lower())
        return "".join(f" {letter} " if _is_wide(letter) else letter for letter in kept).split()


def overlap_scores(replies: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """ROUGE is the mean F-measure with no stemming, and BLEU is that of all the replies together."""
    from rouge_score.rouge_scorer import RougeScorer  # they take a second to import
    from sacrebleu import BLEU

    replies, references = ([text.strip() for text in texts] for texts in (replies, references))
    scorer = RougeScorer(list(ROUGE.values()), tokenizer=_Words())
    rouge = list(map(scorer.score, references, replies))
    letters = "".join(references)
    unspaced = 2 * sum(map(_is_wide, letters)) > len(letters)
    # Without the effective order, replies that are all under four words would score 0, however right.
    metric = BLEU(tokenize="char" if unspaced else "13a", force=True, effective_order=True)
    bleu = metric.corpus_score(replies, [references])
    return {
        "exact_match": fmean(map(str.__eq__, replies, references)),
        **{ours: fmean(one[theirs].fmeasure for one in rouge) for ours, theirs in ROUGE.items()},
        "bleu": min(1.0, bleu.score / 100),
    }


def _is_wide(letter: str) -> bool:
    """As in Chinese and Japanese, where no space parts the words."""
    return unicodedata.east_asian_width(letter) == "W"
