"""What `reward`, `dpo`, `ppo` and `best_of_n` share. docs/preferences.md describes all four."""
