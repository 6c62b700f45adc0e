"""The LLaMA-Factory keys that set no field of the spec."""

from lorakeet.importers import key_tables as tables
from lorakeet.importers.draft import Outcome
from lorakeet.importers.section import Section

_FEATURES = {
    "GaLore": "use_galore | galore_*",
    "APOLLO": "use_apollo | apollo_*",
    "BAdam": "use_badam | badam_*",
    "the optimizer Adam-mini": "use_adam_mini",
    "the optimizer Muon": "use_muon",
    "settings of another optimizer": "optim_args optim_target_modules adafactor",
    "LoRA+": "loraplus_lr_ratio | loraplus_lr_embedding",
    "LLaMA Pro": "use_llama_pro",
    "Mixture-of-Depths": "mixture_of_depths",
    "the DFT loss": "use_dft_loss",
    "the ASFT loss": "use_asft_loss | asft_alpha",
    "the EAFT loss": "use_eaft_loss | eaft_alpha",
    "label smoothing": "label_smoothing_factor",
    "changing the model's attention or context length": "rope_scaling shift_attn",
    "training from random weights": "train_from_scratch",
    "training without the language model": "freeze_language_model",
    "training on the rows in order": "disable_shuffling",
    "tokens from a file; list them in add_special_tokens": "new_special_tokens_config | init_special_tokens",
    "another format for tool calls than the chat template's": "tool_format",
    "keeping reasoning in earlier turns": "preserve_thinking",
    "an adapter in a subfolder; add it to adapter_name_or_path": "adapter_folder",
    "resuming another tool's checkpoint; see adapter_name_or_path": "resume_from_checkpoint",
    "KTransformers' extra experts": "kt_use_lora_experts | kt_lora_expert_*",
}
_APPROXIMATED = {
    "the job trains in 16 bits": "fp8",
    "the whole model is loaded on GPUs, without KTransformers": "use_kt",
    "DeepSpeed replaces this backend": "use_mca use_megatron_bridge use_hyper_parallel",
    "rows are always shuffled together": "group_by_length data_seed",
    "the whole dataset is read first; see a source's maxRows": "streaming",
}
_NEEDLESS = {
    tables.SPEED: "flash_attn use_unsloth* enable_liger_kernel use_liger_kernel *gradient_checkpointing* "
    "use_reentrant_gc use_v1_kernels use_kv_cache use_cache torch_compile* torch_empty_cache_steps kt_* *_fusion "
    "per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size double_quantization recompute_* "
    "moe_grouped_gemm moe_token_dispatcher_type use_packed_sequences",
    tables.PRECISION: "bf16* fp16* pure_bf16 tf32 fp8_* upcast_* mixed_precision",
    tables.LOADING: "cache_dir overwrite_cache preprocessing_* dataloader_* tokenized_path buffer_size resize_vocab "
    "use_fast_tokenizer split_special_tokens low_cpu_mem_usage offload_folder data_shared_file_system "
    "remove_unused_columns ignore_pad_token_for_loss",
    tables.DISTRIBUTION: "ddp_* fsdp_* local_rank ray_* master_* resources_per_worker placement_strategy overlap_* "
    "use_distributed_optimizer sequence_parallel expert_model_parallel_size accelerator_config",
    tables.LOGGING: "logging_* log_level* plot_loss disable_tqdm print_param_status include_*_per_second "
    "include_num_input_tokens_seen",
    tables.OUTPUT: "output_dir overwrite_output_dir",
    tables.RESUMING: "save_only_model save_safetensors save_on_each_node",
    "a job with validation rows evaluates before and after training": "do_eval eval_on_start",
    "it applies only to images, video or audio": "image_* video_* audio_* use_audio_in_video crop_to_patches media_dir",
}
_LEFT_OUT = {
    tables.TRACKERS: "run_name use_swanlab swanlab_* project trackio_*",
    "these evaluations are not run; see evaluation.metrics": "do_predict predict_with_generate compute_accuracy "
    "eval_num_beams eval_on_each_dataset skip_special_tokens",
    "see output.publishUri and output.merge": "push_to_hub hub_* export_*",
    "it is for inference": "infer_* vllm_* sglang_*",
    "there is no profiler": "enable_torch_profiler profiler_* profile_modules",
}


def classify_other_keys(config: Section) -> None:
    for key in ("freeze_vision_tower", "freeze_multi_modal_projector"):
        if key in config.remaining():
            config.only(key, [True], "training a vision tower without images, or with finetuning_type: freeze")
    tables.apply_features(config, _FEATURES)
    tables.apply_reasons(config, Outcome.APPROXIMATED, _APPROXIMATED)
    tables.apply_reasons(config, Outcome.NEEDLESS, _NEEDLESS)
    tables.apply_reasons(config, Outcome.LEFT_OUT, _LEFT_OUT)
