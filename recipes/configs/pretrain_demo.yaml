# The default run: a Llama of half a million weights on generated stories. The rate suits every optimizer roughly.
dataset_name: "generated:stories"
output_dir: runs/pretrain

hidden_size: 128
num_hidden_layers: 2
num_attention_heads: 4
vocab_size: 512
max_length: 64

learning_rate: 5.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.1
max_steps: 300
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
logging_steps: 30
save_strategy: "no"
