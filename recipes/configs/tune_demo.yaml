# The default study: freeze-thaw search for the pretrain recipe's tiny Llama, on generated stories.
recipe: pretrain
settings:
  hidden_size: 64
  max_steps: 100
space:
  learning_rate: {low: 1.0e-4, high: 1.0e-1, log: true}
  warmup_steps: {low: 0.0, high: 0.4}
  weight_decay: [0.0, 0.1]

metric: eval_loss
segments: 5               # a trial is evaluated, and may pause, after each fifth of its run
budget: 30                # in such segments
utility: {penalty: 0.1}   # the whole budget is worth a tenth of the score's range
