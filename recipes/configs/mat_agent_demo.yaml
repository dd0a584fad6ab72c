# The default run: twelve generated tags, some of them rare.
dataset_name: "generated:tags"
output_dir: runs/mat_agent

num_train_epochs: 30
learning_rate: 3.0e-3
per_device_train_batch_size: 64
per_device_eval_batch_size: 256
logging_steps: 0.1
save_strategy: epoch
save_total_limit: 1
load_best_model_at_end: true
metric_for_best_model: map
