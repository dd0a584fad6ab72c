# The preference stage of the paper's main run (section 4.1), for 8 GPUs of 80 GB. It has never been run with hf_optim.
#
# accelerate launch --config_file recipes/accelerate_configs/fsdp2.yaml recipes/infifpo.py \
#     --config recipes/configs/infifpo_phi4.yaml --dataset_name pairs.jsonl
#
# The paper's pairs are not public, so pass your own with --dataset_name. The paper starts this stage from Phi-4 after
# SFT on other chosen answers: pass such a checkpoint with --model_name_or_path.
model_name_or_path: microsoft/phi-4
# The paper names families and sizes; these Hub ids are our reading of them.
source_models:
  - Qwen/Qwen2.5-14B-Instruct
  - mistralai/Mistral-Small-24B-Instruct-2501
  - google/gemma-3-12b-it
  - Qwen/Qwen2.5-Coder-14B-Instruct
  - Qwen/Qwen2.5-Math-7B-Instruct
output_dir: runs/infifpo-phi4

loss_type: [sigmoid_norm]
beta: 2.5
fusion: max_margin
clip_probabilities: true

learning_rate: 1.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
max_length: 4096
# The paper's global batch of 128, on 8 devices.
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
# A checkpoint takes 176 GB.
save_total_limit: 1
