"""The Axolotl keys that set no field of the spec."""

from lorakeet.importers import key_tables as tables
from lorakeet.importers.draft import Outcome
from lorakeet.importers.section import Section

_HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "expert_parallel", "swanlab", "lm_eval")

_FEATURES = {
    "settings of the processor; see data.maxImagePixels": "processor_kwargs",
    "other boundaries of the trained text than the chat template's": "role_boundaries",
    "a GPTQ base model; pass the unquantized one as --model": "gptq | gptq_*",
    "quantization-aware training": "qat use_onebitllms nvfp4_merge_aware",
    "ReLoRA": "relora relora_steps jagged_restart_steps | relora_* jagged_restart_*",
    "LISA": "lisa_n_layers | lisa_*",
    "LoRA+": "loraplus_lr_ratio | loraplus_lr_embedding",
    "LoftQ": "peft",
    "LoRA that differs between layers": "lora_*_pattern peft_layers_to_transform peft_layer_replication "
    "lora_exclude_modules | peft_layers_pattern",
    "training tokens by their IDs; list them in tokens": "peft_trainable_token_indices",
    "separate learning rates for some layers": "embedding_lr embedding_lr_scale lr_groups",
    "this shape of schedule": "lr_quadratic_warmup cosine_constant_lr_ratio | lr_div_factor",
    "settings of another optimizer": "optim_args optim_target_modules | adam_beta3 adam_epsilon2 dion_* qgalore_*",
    "the EAFT loss": "use_eaft | eaft_*",
    "diffusion training": "diffusion",
    "sparse fine-tuning": "llmcompressor",
    "distillation from stored log-probabilities; see objective.distill": "kd_trainer | kd_*",
    "Spectrum": "spectrum_*",
    "a process reward model": "process_reward_model",
    "centering the rewards": "center_rewards_coefficient",
    "this variant of the DPO loss": "dpo_use_weighting dpo_label_smoothing dpo_norm_loss rpo_alpha dpo_loss_weights",
    "training from random weights": "reinit_weights",
    "changing the model's architecture": "overrides_of_model_* model_kwargs rope_scaling scaling_softmax "
    "s2_attention use_pose | scaling_softmax_* pose_*",
    "changing the tokenizer": "added_tokens_overrides fix_untrained_tokens shrink_embeddings",
    "training on the rows in order": "curriculum_sampling",
    "a custom trainer": "trainer_cls",
}
_APPROXIMATED = {
    "rows are always shuffled together": "shuffle_* group_by_length",
    "duplicates are kept, and preflight warns of them": "dataset_exact_deduplication",
    "short rows are kept": "min_sample_len",
    "data.maxLength is the only limit": "eval_sequence_len max_prompt_len max_packed_sequence_len",
    "the tokenizer and its template come from transformers": "tokenizer_use_mistral_common",
    "fused experts stay unquantized, which needs more memory": "quantize_moe_experts",
    "the job trains in 16 bits": "fp8",
}
_NEEDLESS = {
    tables.SPEED: "*_attention attn_implementation flash_* flex_attn_* sdpa_varlen *_kernel *_kernels liger_* "
    "cut_cross_entropy chunked_cross_entropy* tiled_mlp* torch_compile* deepcompile gradient_checkpointing* "
    "selective_checkpointing *_offloading unsloth_* experts_implementation use_scattermoe use_sonicmoe "
    "gemma4_hybrid_attn_impl dsv4_* llama4_linearized_experts gc_* torch_empty_cache_steps eval_batch_size "
    "auto_find_batch_size precompute_ref_log_probs dpo_padding_free dpo_use_logits_to_keep lora_fan_in_fan_out vllm",
    "Lorakeet batches rows without padding": "pad_to_* eval_sample_packing sample_packing_* *multipack* "
    "batch_flattening pretraining_sample_concatenation",
    tables.PRECISION: "bf16 bfloat16 fp16 float16 float32 tf32 torch_dtype fp8_* fp32_norm* embeddings_skip_upcast "
    "peft_autocast_adapter_dtype",
    tables.LOADING: "model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy cls_model_config "
    "is_*_derived_model base_model_ignore_patterns model_quantization_config* low_cpu_mem_usage lora_on_cpu "
    "experimental_skip_move_to_device qlora_sharded_model_loading dataset_prepared_path dataset_processes "
    "dataset_num_proc dataset_keep_in_memory dataloader_* skip_prepare_dataset remove_unused_columns streaming "
    "device device_map max_memory gpu_memory_limit resize_token_embeddings_to_32x mean_resizing_embeddings strict",
    tables.DISTRIBUTION: "ddp ddp_* fsdp_* local_rank world_size use_ray ray_* resources_per_worker "
    "accelerator_config expert_parallel_* heads_k_stride ring_attn_func",
    tables.LOGGING: "logging_steps debug include_tkps include_tokens_per_second",
    tables.OUTPUT: "output_dir",
    tables.RESUMING: "auto_resume_from_checkpoints save_only_model save_first_step save_safetensors "
    "dynamic_checkpoint tokenizer_save_jinja_files",
    "a vision tower is frozen unless method.trainVisionTower is set": "freeze_mm_modules",
    "HF_TOKEN comes from credentialsSecret, or the environment": "hf_use_auth_token",
}
_LEFT_OUT = {
    tables.TRACKERS: "use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_* use_tensorboard use_comet comet_* "
    "use_swanlab swanlab_* use_trackio trackio_* use_otel_metrics otel_*",
    "a job does not stop on a high loss; see evaluation.gates": "loss_watchdog_*",
    "these evaluations are not run; see evaluation.metrics": "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval "
    "bench_* lm_eval_* eval_table_size eval_max_new_tokens generate_samples num_generation_samples generation_*",
    "only the result is published": "hub_strategy hub_revision push_dataset_to_hub",
    "it is for another Axolotl command": "gradio_* quantization merge_lora merge_method",
    "there is no profiler": "profiler_*",
}


def classify_other_keys(config: Section) -> None:
    plugins = config.names("plugins")
    harmless = tuple(f"axolotl.integrations.{name}." for name in _HARMLESS_PLUGINS)
    if others := [each for each in plugins if not each.startswith(harmless)]:
        config.unsupported("plugins", f"the plugin {', '.join(others)}")
    else:
        config.needless("plugins", "these plugins do not change what is learned")
    for key in ("tokenizer_config", "base_model_config"):
        config.only(key, [config.values.get("base_model")], "a tokenizer or config from another model")
    overrides = config.child("model_config")
    overrides.needless("output_router_logits", "the load-balancing loss is on whenever routers are trained")
    overrides.carry("router_aux_loss_coef", "training.routerAuxLossCoefficient", float)
    tables.apply_reasons(overrides, Outcome.UNSUPPORTED, {"changing the model's architecture": "*"})
    config.unsupported("resume_from_checkpoint", "resuming another tool's checkpoint; see lora_model_dir")
    tables.apply_features(config, _FEATURES)
    tables.apply_reasons(config, Outcome.APPROXIMATED, _APPROXIMATED)
    tables.apply_reasons(config, Outcome.NEEDLESS, _NEEDLESS)
    tables.apply_reasons(config, Outcome.LEFT_OUT, _LEFT_OUT)
