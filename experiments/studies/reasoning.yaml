# Minutes on a laptop: tiny models learn modular arithmetic, with a chain of steps and without.
task:
  name: modular
  difficulty: [2, 8]
  training_problems: 70k
model:
  depth: 2
  heads: 2
  head_dim: 16
  rope_base: 30  # suits a context of 24, over which the usual base leaves most frequencies still
training:
  batch_tokens: 384
  warmup_tokens: 10k

# Larger models, or longer runs, are almost always right, and leave nothing for more samples to gain.
sizes:
  - model.width: 12
  - model.width: 14
  - model.width: 16
  - model.width: 20
tokens: [400k, 630k, 1M]

think:
  problems: 280
  samples: 32
  budgets: [0, 2, 4, 6, 8]
  budget_samples: 2
  search_widths: [4, 16]

variants:
  chain:
  direct:
    task.form: direct
  verifier:
    objective: verify
    sizes: [model.width: 24]
    tokens: 1M
