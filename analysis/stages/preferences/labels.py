"""Who labelled the pairs, in words, by their `labels` column."""

LABELS = {"file": "from the file", "checker": "labelled by the checker", "model": "labelled by a model"}
