# SARA under GaLore's published settings for its 60M model: 512 rows of 256 tokens a step, here from 8 devices.
# It has not been run at this size.
#
# accelerate launch --config_file recipes/accelerate_configs/ddp.yaml recipes/pretrain.py \
#     --config recipes/configs/pretrain_60m.yaml
dataset_name: allenai/c4
dataset_config: en
dataset_streaming: true
output_dir: runs/llama-60m

hidden_size: 512
intermediate_size: 1376
num_hidden_layers: 8
num_attention_heads: 8
tokenizer_name: google-t5/t5-small
dtype: bfloat16
max_length: 256

optimizer: sara
optimizer_kwargs: {rank: 128, update_interval: 200, scale: 0.25}  # add `inner: adam` for the paper's rule
adam_epsilon: 1.0e-6
learning_rate: 1.0e-2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 0.1
max_grad_norm: 0
max_steps: 10000
per_device_train_batch_size: 64
save_steps: 1000
