"""What the later stages of a study show. Each kind of finding is one folder, and one entry in findings.py."""
