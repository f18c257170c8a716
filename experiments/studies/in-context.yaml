# Minutes on a laptop: tiny models learn to read a table from their context, and every episode has a new one.
task:
  name: lookup
  training_problems: 50k
model:
  depth: 2  # the fewest layers that hold an induction head
  head_dim: 8
  rope_base: 30  # suits a context of 24, over which the usual base leaves most frequencies still
training:
  batch_tokens: 384
  warmup_tokens: 10k

sizes:
  - model.width: 8
  - model.width: 16
  - model.width: 32
  - model.width: 64
tokens: [300k, 600k, 1.2M]

stages:
  shown:
    objective: in_context
    examples.max_examples: 1  # an episode brings its own demonstrations
    training.batch_tokens: 2400  # the questions that are scored at once
    vary:
      objective.shots: [0, 1, 2, 4, 8]
  control:
    objective: {name: in_context, shuffled: true}
    examples.max_examples: 1
    training.batch_tokens: 2400
    vary:
      objective.shots: [1, 2, 4, 8]
