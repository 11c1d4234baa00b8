"""The engine arguments of vLLM 0.4 to 0.35 that Tokenmill does not have, and the answer that each gets."""

from tokenmill.config.vllm_table import VllmTable

VLLM_OPTIONS = VllmTable()
_refuse, _ignore = VLLM_OPTIONS.refuse, VLLM_OPTIONS.ignore

_refuse(
    "replicas share nothing, so each one behind a balancer is an ordinary server",
    switches="data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb",
    data_parallel_rank=0,
    data_parallel_start_rank=0,
)
_refuse("one command starts the ranks of all machines, with distributed_executor_backend=ray", nnodes=1, node_rank=0)
_refuse("a context is not cut among ranks", decode_context_parallel_size=1, prefill_context_parallel_size=1)
_refuse("an FP8 cache takes its scales from the checkpoint", values="quantization_param_path")
_refuse("quantization chooses among the ways to quantise on load", values="quantization_config")
_refuse("of PEFT's methods, only LoRA is applied", switches="enable_prompt_adapter")
_refuse("an adapter is applied to every module that it was trained on", lists="lora_target_modules")
_refuse(
    "an adapter is given as the model, or chosen by a request", values="default_mm_loras qlora_adapter_name_or_path"
)
_refuse(
    "the engine takes only text, tokens and images",
    switches="enable_prompt_embeds enable_mm_embeds mm_encoder_only enable_return_routed_experts",
    values="io_processor_plugin diffusion_config aux_output_config engram_config",
)
_refuse(
    "the sampler does not have this feature",
    switches="watermark return_sampling_mask enable_trace_replay",
    values="watermark_config",
    lists="logits_processors masked_token_ids",
)
_refuse(
    "reasoning_parser chooses among the thinking tags that are built in",
    values="reasoning_config",
    reasoning_parser_plugin="",
)
_refuse(
    "the KV cache stays on the device, and only cpu_offload_gb and load_weights move weights",
    values="kv_transfer_config kv_events_config ec_transfer_config ec_events_config weight_transfer_config",
    offload_group_size=0,
    kv_offloading_size=0,
)
_refuse(
    "vLLM's classes cannot be replaced here",
    values="scheduler_cls model_class_overrides",
    worker_cls="auto",
    worker_extension_cls="",
)
_refuse(
    "the model is read from its own config.json, which hf_overrides can change",
    switches="disable_sliding_window",
    values="hf_config_path",
    config_format=("auto", "hf"),
)

_ignore(
    "it is obsolete in vLLM too",
    switches="""engine_use_ray use_v2_block_manager disable_async_output_proc
    multi_step_stream_outputs disable_cascade_attn disable_mm_preprocessor_cache
    enable_multimodal_encoder_data_parallel
    speculative_disable_mqa_scorer disable_logprobs_during_spec_decoding enable_lora_bias""",
    values="""max_context_len_to_capture max_seq_len_to_capture num_lookahead_slots tokenizer_pool_size
    tokenizer_pool_type tokenizer_pool_extra_config lora_extra_vocab_size image_input_type image_token_id
    image_input_shape image_feature_size scheduler_delay_factor num_scheduler_steps preemption_mode max_paddings
    max_num_partial_prefills max_long_partial_prefills
    speculative_draft_tensor_parallel_size spec_decoding_acceptance_method max_prompt_adapters
    typical_acceptance_sampler_posterior_threshold typical_acceptance_sampler_posterior_alpha max_prompt_adapter_token
    long_lora_scaling_factors override_neuron_config override_attention_dtype logits_processor_pattern""",
    lists="cuda_graph_sizes",
    swap_space=0,
)
_ignore(
    "it tunes vLLM's compiler or kernels",
    switches="""enable_flashinfer_autotune monokernel use_fp64_gumbel enable_batch_sharded_sampling
    enable_cumem_allocator fail_on_environ_validation allow_deprecated_quantization checkpoint_prepare_on_startup""",
    values="""compilation_config optimization_level performance_mode max_cudagraph_capture_size attention_backend
    attention_config kernel_config linear_backend moe_backend ir_op_priority additional_config gdn_prefill_backend
    kda_decode_backend kda_prefill_backend sparse_indexer_topk_backend
    renderer_num_workers watchdog_config""",
    lists="cudagraph_capture_sizes",
)
_ignore(
    "it tunes vLLM's scheduler or cache",
    switches="""disable_hybrid_kv_cache_manager enable_extensible_kv_cache kv_sharing_fast_prefill
    long_prefill_token_threshold_adaptive scheduler_reserve_full_isl swa_bounded_replay""",
    values="""async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
    long_prefill_token_threshold max_num_active_seqs max_num_scheduled_tokens prefill_schedule_interval
    prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit""",
    stream_interval=1,
)
_ignore(
    "llguidance enforces every constraint",
    switches="guided_decoding_disable_fallback",
    values="guided_decoding_backend",
)
_ignore("an FP8 cache has the checkpoint's scales, or else scales of 1", switches="calculate_kv_scales")
_ignore("every layer's cache has the type kv_cache_dtype", lists="kv_cache_dtype_skip_layers")
_ignore(
    "it tunes vLLM's loader",
    switches="shuffle_safetensors_files",
    values="""max_parallel_loading_workers model_loader_extra_config pt_load_map_location
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads""",
    lists="ignore_patterns",
)
_ignore(
    "it tunes how vLLM's ranks meet and share their work",
    switches="""disable_custom_all_reduce disable_nccl_for_dp_synchronization dcp_q_replicate enable_dbo
    enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance enable_hc_sp
    enable_nccl_comm_suspend enable_shm_tensor_arena numa_bind ray_workers_use_nsight""",
    values="""all2all_backend cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_address
    data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
    dp_sync_interval elastic_ep_max_dp_size eplb_config expert_placement_strategy
    fault_tolerance_config master_addr master_port pp_microbatch_min_tokens ubatch_size""",
    lists="numa_bind_cpus numa_bind_nodes",
)
_ignore(
    "it tunes vLLM's kernels for adapters",
    switches="fully_sharded_loras specialize_active_lora",
    values="lora_split_k_reduction",
)
_ignore("an adapter's changes to the embeddings are always applied", switches="enable_lora_embedding_modules")
_ignore(
    "it concerns adapters for experts, encoders or classifiers, which are not applied",
    switches="enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora",
    values="max_expert_lora_rank max_lora_cls_labels",
)
_ignore("sleep needs no preparation here, and always works", switches="enable_sleep_mode")
_ignore(
    "it tunes vLLM's own ways to offload or sleep",
    switches="sleep_mode_offload_cudagraph",
    values="""kv_offloading_backend max_async_kv_loads_per_step max_num_inflight_kv_loads offload_backend
    offload_num_in_group offload_prefetch_step sleep_mode_backend""",
    lists="cpu_offload_params offload_params sleep_preserve_parameter_names",
)
_ignore(
    "it tunes how vLLM reads, keeps or encodes images, or concerns audio or video",
    switches="disable_chunked_mm_input interleave_mm_strings mm_device_do_normalize skip_mm_profiling",
    values="""ec_manager_config encoder_cache_size media_io_kwargs mm_encoder_attn_backend
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
    mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
    mm_processor_device mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
    video_pruning_method video_pruning_rate""",
)
_ignore(
    "it tunes vLLM's recurrent layers",
    switches="enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm",
    values="""mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_philox_rounds mamba_prefill_backend
    mamba_cache_mode mamba_ssu_algorithm replayssm_buffer_len""",
)
_ignore(
    "only `tokenmill serve` reads it",
    switches="enable_log_requests",
    values="log_level max_log_len max_num_queued_reqs max_num_queued_tokens otlp_traces_endpoint shutdown_timeout",
    lists="served_model_name",
    disable_log_requests=True,
    disable_log_stats=True,
)
_ignore(
    "it concerns vLLM's logs, metrics or traces (TOKENMILL_LOGGING_LEVEL sets how much is logged)",
    switches="""aggregate_engine_logging cudagraph_metrics enable_layerwise_nvtx_tracing
    enable_logging_iteration_details enable_mfu_metrics jit_monitor_verbose kv_cache_metrics""",
    values="""custom_histogram_buckets jit_monitor_mode kv_cache_metrics_sample logging_config
    per_request_spec_decode_metrics profiler_config show_hidden_metrics_for_version""",
    lists="collect_detailed_traces",
)
