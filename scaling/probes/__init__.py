"""Linear heads on a run's frozen states: a yardstick that every objective and tokenizer shares."""
