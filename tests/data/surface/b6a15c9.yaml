# Written by tests/surface.py. Never edit it.
properties:
  python:
    properties:
      LLM:
        properties:
          __init__:
            properties:
              self: {}
              model: {default: None}
              '**': {}
            positional: [self, model]
            required: [self]
          generate:
            properties:
              self: {}
              prompts: {}
              sampling_params: {default: None}
              use_tqdm: {default: 'False'}
            positional: [self, prompts, sampling_params]
            required: [self, prompts]
          chat:
            properties:
              self: {}
              messages: {}
              sampling_params: {default: None}
              use_tqdm: {default: 'False'}
              '**': {}
            positional: [self, messages, sampling_params]
            required: [self, messages]
          close:
            properties:
              self: {}
            positional: [self]
            required: [self]
          __enter__:
            properties:
              self: {}
            positional: [self]
            required: [self]
          __exit__:
            properties:
              self: {}
              '*': {}
            positional: [self]
            required: [self]
      CompletionOutput:
        properties:
          __init__:
            properties:
              self: {}
              index: {}
              text: {}
              token_ids: {}
              finish_reason: {}
              stop_reason: {}
              cumulative_logprob: {}
              logprobs: {}
              reasoning: {}
              tool_calls: {}
            positional: [self, index, text, token_ids, finish_reason, stop_reason, cumulative_logprob,
              logprobs, reasoning, tool_calls]
            required: [self, index, text, token_ids, finish_reason, stop_reason, cumulative_logprob, logprobs,
              reasoning, tool_calls]
          fields: &id001
            type: object
            properties:
              index: {type: integer}
              text: {type: string}
              token_ids:
                type: array
                items: {type: integer}
              finish_reason:
                anyOf:
                - {type: string}
                - {type: 'null'}
              stop_reason:
                anyOf:
                - {type: string}
                - {type: integer}
                - {type: 'null'}
              cumulative_logprob:
                anyOf:
                - {type: number}
                - {type: 'null'}
              logprobs:
                anyOf:
                - type: array
                  items:
                    type: object
                    additionalProperties:
                      type: object
                      properties:
                        logprob: {type: number}
                        rank:
                          anyOf:
                          - {type: integer}
                          - {type: 'null'}
                        decoded_token: {type: string}
                - {type: 'null'}
              reasoning: {type: string}
              tool_calls:
                type: array
                items: {type: array, minItems: 2, maxItems: 2}
      PacelineError:
        properties: {}
      RequestOutput:
        properties:
          __init__:
            properties:
              self: {}
              request_id: {}
              prompt: {}
              prompt_token_ids: {}
              prompt_logprobs: {}
              outputs: {}
              num_cached_tokens: {}
              speculation: {}
            positional: [self, request_id, prompt, prompt_token_ids, prompt_logprobs, outputs, num_cached_tokens,
              speculation]
            required: [self, request_id, prompt, prompt_token_ids, prompt_logprobs, outputs, num_cached_tokens,
              speculation]
          fields:
            type: object
            properties:
              request_id: {type: string}
              prompt:
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_token_ids:
                type: array
                items: {type: integer}
              prompt_logprobs:
                anyOf:
                - type: array
                  items:
                    anyOf:
                    - type: object
                      additionalProperties:
                        type: object
                        properties:
                          logprob: {type: number}
                          rank:
                            anyOf:
                            - {type: integer}
                            - {type: 'null'}
                          decoded_token: {type: string}
                    - {type: 'null'}
                - {type: 'null'}
              outputs:
                type: array
                items: *id001
              num_cached_tokens: {type: integer}
              speculation: {type: object}
      SamplingParams:
        properties:
          read:
            properties:
              values: {}
            positional: [values]
            required: [values]
          __init__:
            properties:
              self: {}
              '**': {}
            positional: [self]
            required: [self]
          fields:
            type: object
            properties:
              temperature: {type: number, default: 1.0, minimum: 0, maximum: 2}
              top_p: {type: number, default: 1.0, exclusiveMinimum: 0, maximum: 1}
              top_k: {type: integer, default: 0, minimum: -1, exclusiveMaximum: 2147483648}
              min_p: {type: number, default: 0.0, minimum: 0, maximum: 1}
              repetition_penalty: {type: number, default: 1.0, minimum: 0.01, maximum: 100}
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_tokens: &id004
                default: null
                anyOf:
                - {type: integer, minimum: 0}
                - {type: 'null'}
              min_tokens: {type: integer, default: 0, minimum: 0}
              seed: &id009
                default: null
                anyOf:
                - {type: integer, minimum: -9223372036854775808, exclusiveMaximum: 18446744073709551616}
                - {type: 'null'}
              presence_penalty: {type: number, default: 0.0, minimum: -2, maximum: 2}
              frequency_penalty: {type: number, default: 0.0, minimum: -2, maximum: 2}
              logit_bias:
                type: object
                maxProperties: 1024
                additionalProperties: {type: number, minimum: -100, maximum: 100}
              stop:
                anyOf:
                - {type: string, minLength: 1, maxLength: 1024}
                - type: array
                  items: {type: string, minLength: 1, maxLength: 1024}
              stop_token_ids:
                type: array
                maxItems: 64
                items: {type: integer}
              ignore_eos: {type: boolean, default: false}
              skip_special_tokens: {type: boolean, default: true}
              structured_outputs: &id011
                default: null
                anyOf:
                - type: object
                  properties:
                    json:
                      default: null
                      anyOf:
                      - {type: object}
                      - {type: string}
                      - {type: 'null'}
                    json_object:
                      default: null
                      anyOf:
                      - type: boolean
                        enum: [true]
                      - {type: 'null'}
                    regex:
                      default: null
                      anyOf:
                      - {type: string, minLength: 1, maxLength: 65536}
                      - {type: 'null'}
                    choice:
                      default: null
                      anyOf:
                      - type: array
                        minItems: 1
                        maxItems: 4096
                        items: {type: string, minLength: 1, maxLength: 65536}
                      - {type: 'null'}
                    grammar:
                      default: null
                      anyOf:
                      - {type: string, minLength: 1, maxLength: 65536}
                      - {type: 'null'}
                - {type: 'null'}
              include_stop_str_in_output:
                type: boolean
                enum: [false]
                default: false
              best_of:
                type: integer
                enum: [1]
                default: 1
              cache_salt: {type: string, default: '', maxLength: 1024}
              speculation:
                type: object
                default: {mode: auto, budget: null, trace: false}
                properties:
                  mode:
                    type: string
                    enum: [auto, 'off', chain, tree]
                    default: auto
                  budget:
                    default: null
                    anyOf:
                    - {type: integer, minimum: 0, maximum: 255}
                    - {type: 'null'}
                  trace: {type: boolean, default: false}
              n: {type: integer, default: 1, minimum: 1, maximum: 128}
              logprobs: &id002
                default: null
                anyOf:
                - {type: integer, minimum: 0, maximum: 20}
                - {type: 'null'}
              echo:
                type: boolean
                enum: [false]
                default: false
              prediction:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_logprobs: *id002
      Settings:
        properties:
          overrides: {}
          drafter_replicas: {}
          fields:
            type: object
            properties:
              model: &id003
                default: null
                anyOf:
                - {type: string, minLength: 1}
                - {type: 'null'}
              served_model_name: *id003
              chat_template: *id003
              drafter: *id003
              drafter_mask_token_id: *id004
              drafter_block_size:
                default: null
                anyOf:
                - {type: integer, minimum: 2, maximum: 256}
                - {type: 'null'}
              drafter_first_row:
                default: null
                anyOf:
                - {type: integer, minimum: 0, maximum: 1}
                - {type: 'null'}
              drafter_rope_theta:
                default: null
                anyOf:
                - {type: number, exclusiveMinimum: 1}
                - {type: 'null'}
              drafter_window:
                default: null
                anyOf:
                - {type: integer, minimum: 1, exclusiveMaximum: 1073741824}
                - {type: 'null'}
              dtype: &id008
                type: string
                enum: [auto, float32, bfloat16, float16]
                default: auto
              quantization:
                type: string
                enum: [auto, none, q8_0]
                default: auto
              max_model_len:
                default: null
                anyOf:
                - {type: integer, minimum: 2}
                - {type: 'null'}
              max_num_seqs: {type: integer, default: 64, minimum: 1}
              max_queued_requests: {type: integer, default: 256, minimum: 0}
              max_num_batched_tokens: &id005
                default: null
                anyOf:
                - {type: integer, minimum: 1}
                - {type: 'null'}
              kv_cache_memory_bytes: *id005
              enable_prefix_caching: {type: boolean, default: true}
              gpu_memory_utilization:
                default: null
                anyOf:
                - {type: number, exclusiveMinimum: 0, maximum: 1}
                - {type: 'null'}
              enforce_eager: {type: boolean, default: false}
              attention_backend:
                type: string
                enum: [auto, triton, flash]
                default: auto
              cpu_threads:
                default: null
                anyOf:
                - {type: integer, minimum: 1, maximum: 64}
                - {type: 'null'}
              tensor_parallel_size: {type: integer, default: 1, minimum: 1, maximum: 64}
              placement:
                type: string
                enum: [split, colocated]
                default: split
              targets: {type: integer, default: 1, minimum: 1}
              drafters: *id005
              max_targets: *id005
              max_drafters: *id005
              max_ingresses: {type: integer, default: 1, minimum: 1}
              streams_per_ingress: {type: integer, default: 256, minimum: 1}
              drafter_utilization: {type: number, default: 0.8, exclusiveMinimum: 0, maximum: 1}
              upscale_delay_s: {type: number, default: 5, minimum: 0, maximum: 1000000.0}
              downscale_delay_s: {type: number, default: 300, minimum: 0, maximum: 1000000.0}
              target_gpus: &id006
                default: null
                anyOf:
                - {type: number, minimum: 0, maximum: 1}
                - {type: 'null'}
              drafter_gpus: *id006
              target_nodes: &id007
                default: null
                anyOf:
                - {type: string, pattern: '^[\w./-]+=[\w.-]+$'}
                - {type: 'null'}
              drafter_nodes: *id007
              ingress_nodes: *id007
              allowed_origins:
                default: null
                anyOf:
                - type: array
                  items: {type: string, pattern: '^(\*|[a-z][\w+.-]*://[^/\s]+)$'}
                - {type: 'null'}
              enable_log_requests: {type: boolean, default: false}
      paceline.app:build:
        properties:
          settings: {}
        positional: [settings]
        required: [settings]
      paceline.deployments.scaling:by_load:
        properties:
          context: {}
        positional: [context]
        required: [context]
  llm_settings:
    enum: [chat_template, drafter, drafter_mask_token_id, drafter_block_size, drafter_first_row, drafter_rope_theta,
      drafter_window, dtype, quantization, max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_memory_bytes,
      enable_prefix_caching, gpu_memory_utilization, enforce_eager, attention_backend, cpu_threads, tensor_parallel_size]
  commands:
    properties:
      serve:
        properties:
          model: {type: string, default: None}
          --config: {type: string, default: None}
          --host: {type: string, default: None}
          --port: {type: integer, minimum: 1, maximum: 65535, default: None}
          --address: {type: string, default: None}
          --api-key: {type: string, variable: PACELINE_API_KEY, default: None}
          --served-model-name: {type: string, default: None}
          --chat-template: {type: string, default: None}
          --drafter: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
          --dtype: *id008
          --quantization:
            type: string
            enum: [auto, none, q8_0]
            default: auto
          --max-model-len: {type: integer, default: None}
          --max-num-seqs: {type: integer, default: '64'}
          --max-queued-requests: {type: integer, default: '256'}
          --max-num-batched-tokens: {type: integer, default: None}
          --kv-cache-memory-bytes: {type: integer, default: None}
          --enable-prefix-caching: {type: boolean, default: 'True'}
          --gpu-memory-utilization: {type: number, default: None}
          --enforce-eager: {type: boolean, default: 'False'}
          --attention-backend:
            type: string
            enum: [auto, triton, flash]
            default: auto
          --cpu-threads: {type: integer, default: None}
          --tensor-parallel-size: {type: integer, default: '1'}
          --placement:
            type: string
            enum: [split, colocated]
            default: split
          --targets: {type: integer, default: '1'}
          --drafters: {type: integer, default: None}
          --max-targets: {type: integer, default: None}
          --max-drafters: {type: integer, default: None}
          --max-ingresses: {type: integer, default: '1'}
          --streams-per-ingress: {type: integer, default: '256'}
          --drafter-utilization: {type: number, default: '0.8'}
          --upscale-delay-s: {type: number, default: '5'}
          --downscale-delay-s: {type: number, default: '300'}
          --target-gpus: {type: number, default: None}
          --drafter-gpus: {type: number, default: None}
          --target-nodes: {type: string, default: None}
          --drafter-nodes: {type: string, default: None}
          --ingress-nodes: {type: string, default: None}
          --allowed-origins:
            type: array
            items: {type: string}
            default: None
          --enable-log-requests: {type: boolean, default: 'False'}
          --no-enable-prefix-caching: {}
          --no-enforce-eager: {}
          --no-enable-log-requests: {}
        positional: [model]
        required: []
      config:
        properties:
          model: {type: string, default: None}
          --host: {type: string, default: 127.0.0.1}
          --port: {type: integer, minimum: 1, maximum: 65535, default: '8000'}
          --served-model-name: {type: string, default: None}
          --chat-template: {type: string, default: None}
          --drafter: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
          --dtype: *id008
          --quantization:
            type: string
            enum: [auto, none, q8_0]
            default: auto
          --max-model-len: {type: integer, default: None}
          --max-num-seqs: {type: integer, default: '64'}
          --max-queued-requests: {type: integer, default: '256'}
          --max-num-batched-tokens: {type: integer, default: None}
          --kv-cache-memory-bytes: {type: integer, default: None}
          --enable-prefix-caching: {type: boolean, default: 'True'}
          --gpu-memory-utilization: {type: number, default: None}
          --enforce-eager: {type: boolean, default: 'False'}
          --attention-backend:
            type: string
            enum: [auto, triton, flash]
            default: auto
          --cpu-threads: {type: integer, default: None}
          --tensor-parallel-size: {type: integer, default: '1'}
          --placement:
            type: string
            enum: [split, colocated]
            default: split
          --targets: {type: integer, default: '1'}
          --drafters: {type: integer, default: None}
          --max-targets: {type: integer, default: None}
          --max-drafters: {type: integer, default: None}
          --max-ingresses: {type: integer, default: '1'}
          --streams-per-ingress: {type: integer, default: '256'}
          --drafter-utilization: {type: number, default: '0.8'}
          --upscale-delay-s: {type: number, default: '5'}
          --downscale-delay-s: {type: number, default: '300'}
          --target-gpus: {type: number, default: None}
          --drafter-gpus: {type: number, default: None}
          --target-nodes: {type: string, default: None}
          --drafter-nodes: {type: string, default: None}
          --ingress-nodes: {type: string, default: None}
          --allowed-origins:
            type: array
            items: {type: string}
            default: None
          --enable-log-requests: {type: boolean, default: 'False'}
          --no-enable-prefix-caching: {}
          --no-enforce-eager: {}
          --no-enable-log-requests: {}
        positional: [model]
        required: []
      chat:
        properties:
          --url: {type: string, default: 'http://127.0.0.1:8000'}
          --api-key: {type: string, variable: PACELINE_API_KEY, default: None}
          --system-prompt: {type: string, default: None}
          --max-tokens: {type: integer, default: None}
          --temperature: {type: number, default: None}
          --speculation:
            type: string
            enum: [auto, 'off', chain, tree]
            default: auto
          --budget: {type: integer, default: None}
        positional: []
        required: []
      generate:
        properties:
          model: {type: string, default: None}
          --prompt: {type: string, default: None}
          --prompt-ids: {type: string, default: None}
          --max-tokens: {type: integer, default: None}
          --temperature: {type: number, default: '0.0'}
          --seed: {type: integer, default: None}
          --speculation:
            type: string
            enum: [auto, 'off', chain, tree]
            default: auto
          --budget: {type: integer, default: None}
          --json: {type: boolean, default: 'False'}
          --chat-template: {type: string, default: None}
          --drafter: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
          --dtype: *id008
          --quantization:
            type: string
            enum: [auto, none, q8_0]
            default: auto
          --max-model-len: {type: integer, default: None}
          --max-num-seqs: {type: integer, default: '64'}
          --max-num-batched-tokens: {type: integer, default: None}
          --kv-cache-memory-bytes: {type: integer, default: None}
          --enable-prefix-caching: {type: boolean, default: 'True'}
          --gpu-memory-utilization: {type: number, default: None}
          --enforce-eager: {type: boolean, default: 'False'}
          --attention-backend:
            type: string
            enum: [auto, triton, flash]
            default: auto
          --cpu-threads: {type: integer, default: None}
          --tensor-parallel-size: {type: integer, default: '1'}
          --no-enable-prefix-caching: {}
          --no-enforce-eager: {}
        positional: [model]
        required: []
      bench:
        properties:
          model: {type: string, default: None}
          --prompts: {type: string, default: None}
          --modes: {type: string, default: 'off,chain:3,tree:7,auto'}
          --concurrency: {type: string, default: None}
          --request-rate: {type: number, default: None}
          --max-tokens: {type: integer, default: '128'}
          --temperature: {type: number, default: '0.0'}
          --url: {type: string, default: None}
          --api-key: {type: string, variable: PACELINE_API_KEY, default: None}
          --json: {type: string, default: None}
          --plot: {type: string, default: None}
          --chat-template: {type: string, default: None}
          --drafter: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
          --dtype: *id008
          --quantization:
            type: string
            enum: [auto, none, q8_0]
            default: auto
          --max-model-len: {type: integer, default: None}
          --max-num-seqs: {type: integer, default: '64'}
          --max-num-batched-tokens: {type: integer, default: None}
          --kv-cache-memory-bytes: {type: integer, default: None}
          --enable-prefix-caching: {type: boolean, default: 'True'}
          --gpu-memory-utilization: {type: number, default: None}
          --enforce-eager: {type: boolean, default: 'False'}
          --attention-backend:
            type: string
            enum: [auto, triton, flash]
            default: auto
          --cpu-threads: {type: integer, default: None}
          --tensor-parallel-size: {type: integer, default: '1'}
          --no-enable-prefix-caching: {}
          --no-enforce-eager: {}
        positional: [model]
        required: []
      train:
        properties:
          model: {type: string, default: None}
          --prompts: {type: string, default: None}
          --out: {type: string, default: None}
          --max-prompts: {type: integer, minimum: 1, default: None}
          --max-tokens: {type: integer, minimum: 2, default: '160'}
          --epochs: {type: number, default: '1.5'}
          --layers: {type: integer, minimum: 1, maximum: 16, default: '2'}
          --block-size: {type: integer, minimum: 2, maximum: 32, default: '5'}
          --draft-vocab-size: {type: integer, minimum: 16, default: '6144'}
          --head:
            type: string
            enum: [dspark, domino, none]
            default: dspark
          --keep-work: {type: boolean, default: 'False'}
          --dtype: *id008
          --quantization:
            type: string
            enum: [auto, none, q8_0]
            default: auto
          --max-model-len: {type: integer, default: None}
          --cpu-threads: {type: integer, default: None}
        positional: [model]
        required: [--prompts, --out]
      convert:
        properties:
          source: {type: string, default: None}
          out: {type: string, default: None}
          --outtype:
            type: string
            enum: [bf16, q8_0]
            default: bf16
          --heads: {type: string, default: None}
          --target: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
        positional: [source, out]
        required: [source, out]
      inspect:
        properties:
          path: {type: string, default: None}
          --target: {type: string, default: None}
          --drafter-mask-token-id: {type: integer, default: None}
          --drafter-block-size: {type: integer, default: None}
          --drafter-first-row: {type: integer, default: None}
          --drafter-rope-theta: {type: number, default: None}
          --drafter-window: {type: integer, default: None}
        positional: [path]
        required: [path]
  routes:
    properties:
      GET /: {}
      GET /openapi.json: {}
      POST /v1/chat/completions:
        properties:
          request:
            type: object
            required: [messages]
            properties:
              chat_template_kwargs:
                anyOf:
                - {type: object}
                - {type: 'null'}
              messages:
                type: array
                minItems: 1
                maxItems: 8192
                items:
                  type: object
                  required: &id036 [role]
                  properties:
                    role:
                      type: string
                      enum: &id037 [system, developer, user, assistant, tool]
                    content: &id034
                      default: ''
                      anyOf:
                      - anyOf:
                        - {type: string}
                        - type: array
                          items:
                            type: object
                            required: &id012 [text]
                            properties:
                              type:
                                default: text
                                anyOf:
                                - {type: string}
                                - {type: 'null'}
                              text: {type: string}
                      - {type: 'null'}
                    name:
                      default: null
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    reasoning:
                      default: null
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    tool_calls:
                      anyOf:
                      - type: array
                        items:
                          type: object
                          required: &id038 [function]
                          properties:
                            id:
                              default: ''
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            type:
                              default: function
                              anyOf:
                              - type: string
                                enum: [function]
                              - {type: 'null'}
                            function:
                              type: object
                              required: &id039 [name]
                              properties:
                                name: {type: string}
                                arguments:
                                  anyOf:
                                  - anyOf:
                                    - {type: string}
                                    - {type: object}
                                  - {type: 'null'}
                      - {type: 'null'}
                    tool_call_id:
                      default: null
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
              tools:
                anyOf:
                - type: array
                  maxItems: 512
                  items:
                    type: object
                    required: &id040 [function]
                    properties:
                      type:
                        default: function
                        anyOf:
                        - type: string
                          enum: [function]
                        - {type: 'null'}
                      function:
                        type: object
                        required: &id041 [name]
                        properties:
                          name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                          description:
                            default: null
                            anyOf:
                            - {type: string}
                            - {type: 'null'}
                          parameters:
                            default: null
                            anyOf:
                            - {type: object}
                            - {type: 'null'}
                          strict:
                            default: false
                            anyOf:
                            - {type: boolean}
                            - {type: 'null'}
                      cache_control:
                        default: null
                        anyOf:
                        - {type: object}
                        - {type: 'null'}
                - {type: 'null'}
              tool_choice:
                default: auto
                anyOf:
                - anyOf:
                  - type: string
                    enum: [auto, none, required]
                  - type: object
                    required: &id042 [function]
                    properties:
                      type:
                        default: function
                        anyOf:
                        - type: string
                          enum: [function]
                        - {type: 'null'}
                      function:
                        type: object
                        required: &id043 [name]
                        properties:
                          name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                - {type: 'null'}
              parallel_tool_calls:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              reasoning_effort:
                default: null
                anyOf:
                - type: string
                  enum: [none, minimal, low, medium, high, xhigh, max]
                - {type: 'null'}
              thinking_token_budget: *id004
              add_generation_prompt:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              continue_final_message:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              temperature: &id015
                default: 1.0
                anyOf:
                - {type: number, minimum: 0, maximum: 2}
                - {type: 'null'}
              top_p: &id016
                default: 1.0
                anyOf:
                - {type: number, exclusiveMinimum: 0, maximum: 1}
                - {type: 'null'}
              top_k: &id017
                default: 0
                anyOf:
                - {type: integer, minimum: -1, exclusiveMaximum: 2147483648}
                - {type: 'null'}
              min_p: &id018
                default: 0.0
                anyOf:
                - {type: number, minimum: 0, maximum: 1}
                - {type: 'null'}
              repetition_penalty: &id019
                default: 1.0
                anyOf:
                - {type: number, minimum: 0.01, maximum: 100}
                - {type: 'null'}
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_tokens: *id005
              min_tokens:
                default: 0
                anyOf:
                - {type: integer, minimum: 0}
                - {type: 'null'}
              seed: *id009
              presence_penalty: &id010
                default: 0.0
                anyOf:
                - {type: number, minimum: -2, maximum: 2}
                - {type: 'null'}
              frequency_penalty: *id010
              logit_bias: &id020
                anyOf:
                - type: object
                  maxProperties: 1024
                  additionalProperties: {type: number, minimum: -100, maximum: 100}
                - {type: 'null'}
              stop: &id021
                anyOf:
                - anyOf:
                  - {type: string, minLength: 1, maxLength: 1024}
                  - type: array
                    items: {type: string, minLength: 1, maxLength: 1024}
                - {type: 'null'}
              stop_token_ids: &id022
                anyOf:
                - type: array
                  maxItems: 64
                  items: {type: integer}
                - {type: 'null'}
              ignore_eos:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              skip_special_tokens:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              structured_outputs: *id011
              include_stop_str_in_output: &id014
                default: false
                anyOf:
                - type: boolean
                  enum: [false]
                - {type: 'null'}
              best_of:
                default: 1
                anyOf:
                - type: integer
                  enum: [1]
                - {type: 'null'}
              cache_salt: &id023
                default: ''
                anyOf:
                - {type: string, maxLength: 1024}
                - {type: 'null'}
              speculation: &id024
                default: {mode: auto, budget: null, trace: false}
                anyOf:
                - type: object
                  properties:
                    mode:
                      default: auto
                      anyOf:
                      - type: string
                        enum: [auto, 'off', chain, tree]
                      - {type: 'null'}
                    budget:
                      default: null
                      anyOf:
                      - {type: integer, minimum: 0, maximum: 255}
                      - {type: 'null'}
                    trace:
                      default: false
                      anyOf:
                      - {type: boolean}
                      - {type: 'null'}
                - {type: 'null'}
              stream:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              user:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              service_tier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              safety_identifier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_key:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_retention:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              client_metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              n: &id025
                default: 1
                anyOf:
                - {type: integer, minimum: 1, maximum: 128}
                - {type: 'null'}
              stream_options: &id026
                default: {include_usage: false, continuous_usage_stats: false, include_obfuscation: false}
                anyOf:
                - type: object
                  properties:
                    include_usage:
                      default: false
                      anyOf:
                      - {type: boolean}
                      - {type: 'null'}
                    continuous_usage_stats:
                      default: false
                      anyOf:
                      - {type: boolean}
                      - {type: 'null'}
                    include_obfuscation:
                      default: false
                      anyOf:
                      - type: boolean
                        enum: [false]
                      - {type: 'null'}
                - {type: 'null'}
              response_format: &id027
                default:
                  type: text
                  json_schema: {description: null, name: '', schema: null, strict: false}
                anyOf:
                - type: object
                  required: [type]
                  properties:
                    type:
                      type: string
                      enum: [text, json_object, json_schema]
                    json_schema:
                      default: {name: '', description: null, schema: null, strict: false}
                      anyOf:
                      - type: object
                        properties:
                          name:
                            default: ''
                            anyOf:
                            - {type: string}
                            - {type: 'null'}
                          description:
                            default: null
                            anyOf:
                            - {type: string}
                            - {type: 'null'}
                          schema:
                            default: null
                            anyOf:
                            - {type: object}
                            - {type: 'null'}
                          strict:
                            default: false
                            anyOf:
                            - {type: boolean}
                            - {type: 'null'}
                      - {type: 'null'}
                - {type: 'null'}
              prediction: &id028
                default: null
                anyOf:
                - type: object
                  required: [content]
                  properties:
                    type:
                      default: content
                      anyOf:
                      - type: string
                        enum: [content]
                      - {type: 'null'}
                    content:
                      anyOf:
                      - {type: string}
                      - type: array
                        items:
                          type: object
                          required: *id012
                          properties:
                            type:
                              default: text
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            text: {type: string}
                - {type: 'null'}
              return_token_ids:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              guided_json: &id029
                default: null
                anyOf:
                - {type: object}
                - {type: string}
                - {type: 'null'}
              guided_regex: &id013
                default: null
                anyOf:
                - {type: string, minLength: 1, maxLength: 65536}
                - {type: 'null'}
              guided_choice: &id030
                default: null
                anyOf:
                - type: array
                  minItems: 1
                  maxItems: 4096
                  items: {type: string, minLength: 1, maxLength: 65536}
                - {type: 'null'}
              guided_grammar: *id013
              use_beam_search: *id014
              priority:
                default: 0
                anyOf:
                - type: integer
                  enum: [0]
                - {type: 'null'}
              store: *id014
              max_completion_tokens: *id005
              logprobs:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              top_logprobs:
                default: 0
                anyOf:
                - {type: integer, minimum: 0, maximum: 20}
                - {type: 'null'}
              echo: *id014
              add_special_tokens: *id014
              include_reasoning:
                default: true
                anyOf:
                - type: boolean
                  enum: [true]
                - {type: 'null'}
              verbosity:
                default: medium
                anyOf:
                - type: string
                  enum: [medium]
                - {type: 'null'}
              modalities:
                anyOf:
                - type: array
                  items:
                    type: string
                    enum: [text]
                - {type: 'null'}
          reply:
            type: object
            properties:
              id: {type: string}
              model: {type: string}
              speculation: &id031
                type: object
                properties:
                  rounds: {type: integer}
                  drafted: {type: integer}
                  accepted: {type: integer}
                  rounds_by_mode:
                    type: object
                    additionalProperties: {type: integer}
                  trace:
                    anyOf:
                    - type: array
                      items:
                        type: object
                        properties:
                          start: {type: integer}
                          anchor: {type: integer}
                          tokens:
                            type: array
                            items: {type: integer}
                          parents:
                            type: array
                            items: {type: integer}
                          accepted: {type: integer}
                    - {type: 'null'}
              object:
                type: string
                enum: [chat.completion]
              created: {type: integer}
              choices:
                type: array
                items:
                  type: object
                  properties:
                    index: {type: integer}
                    finish_reason:
                      type: string
                      enum: [stop, length, tool_calls]
                    stop_reason:
                      anyOf:
                      - {type: string}
                      - {type: integer}
                      - {type: 'null'}
                    logprobs: &id032
                      anyOf:
                      - type: object
                        additionalProperties: {type: array}
                      - {type: 'null'}
                    token_ids:
                      anyOf:
                      - type: array
                        items: {type: integer}
                      - {type: 'null'}
                    message:
                      type: object
                      properties:
                        role:
                          type: string
                          enum: [assistant]
                        content:
                          anyOf:
                          - {type: string}
                          - {type: 'null'}
                        reasoning:
                          anyOf:
                          - {type: string}
                          - {type: 'null'}
                        reasoning_content:
                          anyOf:
                          - {type: string}
                          - {type: 'null'}
                        tool_calls:
                          anyOf:
                          - type: array
                            items:
                              type: object
                              properties:
                                id: {type: string}
                                type:
                                  type: string
                                  enum: [function]
                                function:
                                  type: object
                                  additionalProperties: {type: string}
                          - {type: 'null'}
              usage: &id033
                type: object
                properties:
                  prompt_tokens: {type: integer}
                  completion_tokens: {type: integer}
                  total_tokens: {type: integer}
                  prompt_tokens_details:
                    type: object
                    additionalProperties: {type: integer}
                  completion_tokens_details:
                    type: object
                    additionalProperties: {type: integer}
      POST /v1/completions:
        properties:
          request:
            type: object
            required: [prompt]
            properties:
              temperature: *id015
              top_p: *id016
              top_k: *id017
              min_p: *id018
              repetition_penalty: *id019
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_tokens: *id004
              min_tokens:
                default: 0
                anyOf:
                - {type: integer, minimum: 0}
                - {type: 'null'}
              seed: *id009
              presence_penalty: *id010
              frequency_penalty: *id010
              logit_bias: *id020
              stop: *id021
              stop_token_ids: *id022
              ignore_eos:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              skip_special_tokens:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              structured_outputs: *id011
              include_stop_str_in_output: *id014
              best_of:
                default: 1
                anyOf:
                - type: integer
                  enum: [1]
                - {type: 'null'}
              cache_salt: *id023
              speculation: *id024
              stream:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              user:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              service_tier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              safety_identifier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_key:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_retention:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              client_metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              n: *id025
              stream_options: *id026
              response_format: *id027
              prediction: *id028
              return_token_ids:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              guided_json: *id029
              guided_regex: *id013
              guided_choice: *id030
              guided_grammar: *id013
              use_beam_search: *id014
              priority:
                default: 0
                anyOf:
                - type: integer
                  enum: [0]
                - {type: 'null'}
              store: *id014
              prompt:
                anyOf:
                - {type: string}
                - type: array
                  items: {type: integer}
                - type: array
                  items: {type: string}
                - type: array
                  items:
                    type: array
                    items: {type: integer}
              logprobs: *id002
              echo:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              add_special_tokens:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
          reply:
            type: object
            properties:
              id: {type: string}
              model: {type: string}
              speculation: *id031
              object:
                type: string
                enum: [text_completion]
              created: {type: integer}
              choices:
                type: array
                items:
                  type: object
                  properties:
                    index: {type: integer}
                    finish_reason:
                      type: string
                      enum: [stop, length, tool_calls]
                    stop_reason:
                      anyOf:
                      - {type: string}
                      - {type: integer}
                      - {type: 'null'}
                    logprobs: *id032
                    token_ids:
                      anyOf:
                      - type: array
                        items: {type: integer}
                      - {type: 'null'}
                    text: {type: string}
              usage: *id033
      POST /v1/responses:
        properties:
          request:
            type: object
            required: [input]
            properties:
              chat_template_kwargs:
                anyOf:
                - {type: object}
                - {type: 'null'}
              temperature: *id015
              top_p: *id016
              top_k: *id017
              min_p: *id018
              repetition_penalty: *id019
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_tokens: *id005
              min_tokens:
                default: 0
                anyOf:
                - {type: integer, minimum: 0}
                - {type: 'null'}
              seed: *id009
              presence_penalty: *id010
              frequency_penalty: *id010
              logit_bias: *id020
              stop: *id021
              stop_token_ids: *id022
              ignore_eos:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              skip_special_tokens:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              structured_outputs: *id011
              include_stop_str_in_output: *id014
              best_of:
                default: 1
                anyOf:
                - type: integer
                  enum: [1]
                - {type: 'null'}
              cache_salt: *id023
              speculation: *id024
              stream:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              user:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              service_tier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              safety_identifier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_key:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_retention:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              client_metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              input:
                anyOf:
                - {type: string}
                - type: array
                  items:
                    type: object
                    properties:
                      type:
                        default: message
                        anyOf:
                        - type: string
                          enum: [message, reasoning, function_call, function_call_output]
                        - {type: 'null'}
                      role:
                        default: null
                        anyOf:
                        - type: string
                          enum: [system, developer, user, assistant]
                        - {type: 'null'}
                      content:
                        default: null
                        anyOf:
                        - {type: string}
                        - type: array
                          items:
                            type: object
                            required: *id012
                            properties:
                              type:
                                default: text
                                anyOf:
                                - {type: string}
                                - {type: 'null'}
                              text: {type: string}
                        - {type: 'null'}
                      call_id:
                        default: ''
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      name:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      arguments:
                        default: ''
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      output:
                        default: null
                        anyOf:
                        - {type: string}
                        - type: array
                          items:
                            type: object
                            required: *id012
                            properties:
                              type:
                                default: text
                                anyOf:
                                - {type: string}
                                - {type: 'null'}
                              text: {type: string}
                        - {type: 'null'}
              instructions:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_output_tokens: *id005
              tools:
                anyOf:
                - type: array
                  maxItems: 512
                  items:
                    type: object
                    required: [name, type]
                    properties:
                      name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                      description:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      parameters:
                        default: null
                        anyOf:
                        - {type: object}
                        - {type: 'null'}
                      strict:
                        default: false
                        anyOf:
                        - {type: boolean}
                        - {type: 'null'}
                      type:
                        type: string
                        enum: [function]
                - {type: 'null'}
              tool_choice:
                default: auto
                anyOf:
                - anyOf:
                  - type: string
                    enum: [auto, none, required]
                  - type: object
                    required: [type, name]
                    properties:
                      type:
                        type: string
                        enum: [function]
                      name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                - {type: 'null'}
              parallel_tool_calls:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              text:
                default:
                  format: {description: null, name: '', schema: null, strict: false, type: text}
                  verbosity: medium
                anyOf:
                - type: object
                  properties:
                    format:
                      default: {name: '', description: null, schema: null, strict: false, type: text}
                      anyOf:
                      - type: object
                        properties:
                          name:
                            default: ''
                            anyOf:
                            - {type: string}
                            - {type: 'null'}
                          description:
                            default: null
                            anyOf:
                            - {type: string}
                            - {type: 'null'}
                          schema:
                            default: null
                            anyOf:
                            - {type: object}
                            - {type: 'null'}
                          strict:
                            default: false
                            anyOf:
                            - {type: boolean}
                            - {type: 'null'}
                          type:
                            default: text
                            anyOf:
                            - type: string
                              enum: [text, json_object, json_schema]
                            - {type: 'null'}
                      - {type: 'null'}
                    verbosity:
                      default: medium
                      anyOf:
                      - type: string
                        enum: [medium]
                      - {type: 'null'}
                - {type: 'null'}
              reasoning:
                default: {effort: null, summary: null}
                anyOf:
                - type: object
                  properties:
                    effort:
                      default: null
                      anyOf:
                      - type: string
                        enum: [none, minimal, low, medium, high, xhigh, max]
                      - {type: 'null'}
                    summary:
                      default: null
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                - {type: 'null'}
              include:
                anyOf:
                - type: array
                  items:
                    type: string
                    enum: [reasoning.encrypted_content]
                - {type: 'null'}
              top_logprobs:
                default: 0
                anyOf:
                - type: integer
                  enum: [0]
                - {type: 'null'}
              stream_options:
                default: null
                anyOf:
                - type: object
                  additionalProperties:
                    type: boolean
                    enum: [false]
                - {type: 'null'}
              store: *id014
              background: *id014
              truncation:
                default: disabled
                anyOf:
                - type: string
                  enum: [disabled]
                - {type: 'null'}
              previous_response_id:
                default: null
                anyOf:
                - {type: 'null'}
                - {type: 'null'}
          reply:
            type: object
            properties:
              id: {type: string}
              model: {type: string}
              speculation: *id031
              object:
                type: string
                enum: [response]
              created_at: {type: integer}
              status:
                type: string
                enum: [completed, incomplete]
              output:
                type: array
                items:
                  type: object
                  properties:
                    id: {type: string}
                    type:
                      type: string
                      enum: [message, reasoning, function_call]
                    content:
                      anyOf:
                      - type: array
                        items: {type: object}
                      - {type: 'null'}
                    call_id:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    name:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    arguments:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
              usage:
                type: object
                additionalProperties:
                  anyOf:
                  - {type: integer}
                  - type: object
                    additionalProperties: {type: integer}
      POST /v1/messages:
        properties:
          request: &id044
            type: object
            required: [messages]
            properties:
              chat_template_kwargs:
                anyOf:
                - {type: object}
                - {type: 'null'}
              temperature: *id015
              top_p: *id016
              top_k: *id017
              min_p: *id018
              repetition_penalty: *id019
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              max_tokens: *id005
              min_tokens:
                default: 0
                anyOf:
                - {type: integer, minimum: 0}
                - {type: 'null'}
              seed: *id009
              presence_penalty: *id010
              frequency_penalty: *id010
              logit_bias: *id020
              stop: *id021
              stop_token_ids: *id022
              ignore_eos:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              skip_special_tokens:
                default: true
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              structured_outputs: *id011
              include_stop_str_in_output: *id014
              best_of:
                default: 1
                anyOf:
                - type: integer
                  enum: [1]
                - {type: 'null'}
              cache_salt: *id023
              speculation: *id024
              stream:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              user:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              service_tier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              safety_identifier:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_key:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              prompt_cache_retention:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              client_metadata:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
              messages:
                type: array
                minItems: 1
                maxItems: 8192
                items:
                  type: object
                  required: [role, content]
                  properties:
                    role:
                      type: string
                      enum: [system, user, assistant]
                    content:
                      anyOf:
                      - {type: string}
                      - type: array
                        items:
                          type: object
                          required: [type]
                          properties:
                            type:
                              type: string
                              enum: [text, thinking, redacted_thinking, tool_use, tool_result]
                            text:
                              default: ''
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            thinking:
                              default: ''
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            id:
                              default: ''
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            name:
                              default: null
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            input:
                              anyOf:
                              - {type: object}
                              - {type: 'null'}
                            tool_use_id:
                              default: ''
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            content:
                              default: ''
                              anyOf:
                              - anyOf:
                                - {type: string}
                                - type: array
                                  items:
                                    type: object
                                    required: *id012
                                    properties:
                                      type:
                                        default: text
                                        anyOf:
                                        - {type: string}
                                        - {type: 'null'}
                                      text: {type: string}
                              - {type: 'null'}
                            is_error:
                              default: false
                              anyOf:
                              - {type: boolean}
                              - {type: 'null'}
              system: *id034
              stop_sequences:
                default: null
                anyOf:
                - {type: string, minLength: 1, maxLength: 1024}
                - type: array
                  items: {type: string, minLength: 1, maxLength: 1024}
                - {type: 'null'}
              tools:
                anyOf:
                - type: array
                  maxItems: 512
                  items:
                    type: object
                    required: [name, input_schema]
                    properties:
                      type:
                        default: custom
                        anyOf:
                        - type: string
                          enum: [custom]
                        - {type: 'null'}
                      name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                      description:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      input_schema: {type: object}
                      strict:
                        default: false
                        anyOf:
                        - {type: boolean}
                        - {type: 'null'}
                      cache_control:
                        default: null
                        anyOf:
                        - {type: object}
                        - {type: 'null'}
                      eager_input_streaming:
                        default: false
                        anyOf:
                        - {type: boolean}
                        - {type: 'null'}
                      defer_loading:
                        default: false
                        anyOf:
                        - type: boolean
                          enum: [false]
                        - {type: 'null'}
                - {type: 'null'}
              tool_choice:
                default: {type: auto, name: null, disable_parallel_tool_use: false}
                anyOf:
                - type: object
                  properties:
                    type:
                      default: auto
                      anyOf:
                      - type: string
                        enum: [auto, any, tool, none]
                      - {type: 'null'}
                    name:
                      default: null
                      anyOf:
                      - {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                      - {type: 'null'}
                    disable_parallel_tool_use:
                      default: false
                      anyOf:
                      - {type: boolean}
                      - {type: 'null'}
                - {type: 'null'}
              thinking:
                default: {type: disabled, budget_tokens: null, display: summarized}
                anyOf:
                - type: object
                  properties:
                    type:
                      default: disabled
                      anyOf:
                      - type: string
                        enum: [enabled, adaptive, disabled]
                      - {type: 'null'}
                    budget_tokens:
                      default: null
                      anyOf:
                      - {type: integer, minimum: 0}
                      - {type: 'null'}
                    display:
                      default: summarized
                      anyOf:
                      - type: string
                        enum: [summarized, omitted]
                      - {type: 'null'}
                - {type: 'null'}
              output_config:
                default: {effort: null, format: null}
                anyOf:
                - type: object
                  properties:
                    effort:
                      default: null
                      anyOf:
                      - type: string
                        enum: [none, minimal, low, medium, high, xhigh, max]
                      - {type: 'null'}
                    format:
                      default: null
                      anyOf:
                      - type: object
                        required: [type, schema]
                        properties:
                          type:
                            type: string
                            enum: [json_schema]
                          schema: {type: object}
                      - {type: 'null'}
                - {type: 'null'}
              context_management:
                default: null
                anyOf:
                - type: object
                  properties:
                    edits:
                      anyOf:
                      - type: array
                        items:
                          type: object
                          required: [type, keep]
                          properties:
                            type: {type: string}
                            keep:
                              type: string
                              enum: [all]
                      - {type: 'null'}
                - {type: 'null'}
              cache_control:
                default: null
                anyOf:
                - {type: object}
                - {type: 'null'}
          reply:
            type: object
            properties:
              id: {type: string}
              model: {type: string}
              speculation: *id031
              type:
                type: string
                enum: [message]
              role:
                type: string
                enum: [assistant]
              content:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      enum: [text, thinking, tool_use]
                    text:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    thinking:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    id:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    name:
                      anyOf:
                      - {type: string}
                      - {type: 'null'}
                    input:
                      anyOf:
                      - {type: object}
                      - {type: 'null'}
              stop_reason:
                type: string
                enum: [end_turn, max_tokens, stop_sequence, tool_use]
              stop_sequence:
                anyOf:
                - {type: string}
                - {type: 'null'}
              usage:
                type: object
                additionalProperties: {type: integer}
      GET /v1/models:
        properties:
          reply:
            type: object
            properties:
              object:
                type: string
                enum: [list]
              data:
                type: array
                items: &id035
                  type: object
                  properties:
                    id: {type: string}
                    object:
                      type: string
                      enum: [model]
                    created: {type: integer}
                    owned_by: {type: string}
                    max_model_len: {type: integer}
      GET /v1/models/{name}:
        properties:
          reply: *id035
      POST /tokenize:
        properties:
          request:
            anyOf:
            - type: object
              required: [prompt]
              properties:
                model:
                  default: null
                  anyOf:
                  - {type: string}
                  - {type: 'null'}
                return_token_strs:
                  default: false
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
                prompt: {type: string}
                add_special_tokens:
                  default: true
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
            - type: object
              required: [messages]
              properties:
                chat_template_kwargs:
                  anyOf:
                  - {type: object}
                  - {type: 'null'}
                messages:
                  type: array
                  minItems: 1
                  maxItems: 8192
                  items:
                    type: object
                    required: *id036
                    properties:
                      role:
                        type: string
                        enum: *id037
                      content:
                        default: ''
                        anyOf:
                        - anyOf:
                          - {type: string}
                          - type: array
                            items:
                              type: object
                              required: *id012
                              properties:
                                type:
                                  default: text
                                  anyOf:
                                  - {type: string}
                                  - {type: 'null'}
                                text: {type: string}
                        - {type: 'null'}
                      name:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      reasoning:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                      tool_calls:
                        anyOf:
                        - type: array
                          items:
                            type: object
                            required: *id038
                            properties:
                              id:
                                default: ''
                                anyOf:
                                - {type: string}
                                - {type: 'null'}
                              type:
                                default: function
                                anyOf:
                                - type: string
                                  enum: [function]
                                - {type: 'null'}
                              function:
                                type: object
                                required: *id039
                                properties:
                                  name: {type: string}
                                  arguments:
                                    anyOf:
                                    - anyOf:
                                      - {type: string}
                                      - {type: object}
                                    - {type: 'null'}
                        - {type: 'null'}
                      tool_call_id:
                        default: null
                        anyOf:
                        - {type: string}
                        - {type: 'null'}
                tools:
                  anyOf:
                  - type: array
                    maxItems: 512
                    items:
                      type: object
                      required: *id040
                      properties:
                        type:
                          default: function
                          anyOf:
                          - type: string
                            enum: [function]
                          - {type: 'null'}
                        function:
                          type: object
                          required: *id041
                          properties:
                            name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                            description:
                              default: null
                              anyOf:
                              - {type: string}
                              - {type: 'null'}
                            parameters:
                              default: null
                              anyOf:
                              - {type: object}
                              - {type: 'null'}
                            strict:
                              default: false
                              anyOf:
                              - {type: boolean}
                              - {type: 'null'}
                        cache_control:
                          default: null
                          anyOf:
                          - {type: object}
                          - {type: 'null'}
                  - {type: 'null'}
                tool_choice:
                  default: auto
                  anyOf:
                  - anyOf:
                    - type: string
                      enum: [auto, none, required]
                    - type: object
                      required: *id042
                      properties:
                        type:
                          default: function
                          anyOf:
                          - type: string
                            enum: [function]
                          - {type: 'null'}
                        function:
                          type: object
                          required: *id043
                          properties:
                            name: {type: string, pattern: '^[a-zA-Z0-9_.:/-]{1,128}$'}
                  - {type: 'null'}
                parallel_tool_calls:
                  default: true
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
                reasoning_effort:
                  default: null
                  anyOf:
                  - type: string
                    enum: [none, minimal, low, medium, high, xhigh, max]
                  - {type: 'null'}
                thinking_token_budget:
                  default: null
                  anyOf:
                  - {type: integer, minimum: 0}
                  - {type: 'null'}
                add_generation_prompt:
                  default: true
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
                continue_final_message:
                  default: false
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
                model:
                  default: null
                  anyOf:
                  - {type: string}
                  - {type: 'null'}
                return_token_strs:
                  default: false
                  anyOf:
                  - {type: boolean}
                  - {type: 'null'}
          reply:
            type: object
            properties:
              count: {type: integer}
              max_model_len: {type: integer}
              tokens:
                type: array
                items: {type: integer}
              token_strs:
                anyOf:
                - type: array
                  items: {type: string}
                - {type: 'null'}
      POST /detokenize:
        properties:
          request:
            type: object
            required: [tokens]
            properties:
              model:
                default: null
                anyOf:
                - {type: string}
                - {type: 'null'}
              return_token_strs:
                default: false
                anyOf:
                - {type: boolean}
                - {type: 'null'}
              tokens:
                type: array
                maxItems: 1048576
                items: {type: integer}
          reply:
            type: object
            properties:
              prompt: {type: string}
              token_strs:
                anyOf:
                - type: array
                  items: {type: string}
                - {type: 'null'}
              pieces:
                anyOf:
                - type: array
                  items: {type: string}
                - {type: 'null'}
      POST /v1/messages/count_tokens:
        properties:
          request: *id044
          reply:
            type: object
            properties:
              input_tokens: {type: integer}
      GET /health:
        properties:
          reply:
            type: object
            properties:
              status:
                type: string
                enum: [ok]
      GET /v1/cluster:
        properties:
          reply:
            type: object
            properties:
              targets: &id045
                type: array
                items:
                  type: object
                  properties:
                    id: {type: string}
                    node: {type: string}
                    pid: {type: integer}
                    requests: {type: integer}
              drafters: *id045
              ingresses: *id045
              routers: *id045
      GET /metrics:
        properties: {}
  metrics:
    properties:
      paceline_replicas:
        type: gauge
        labels: [role]
      paceline_num_requests_running:
        type: gauge
        labels: [replica]
      paceline_num_requests_waiting:
        type: gauge
        labels: [replica]
      paceline_kv_cache_usage_perc:
        type: gauge
        labels: [replica]
      paceline_num_preemptions_total:
        type: counter
        labels: [replica]
      paceline_prompt_tokens_total:
        type: counter
        labels: [replica]
      paceline_generation_tokens_total:
        type: counter
        labels: [replica]
      paceline_prefix_cache_queries_total:
        type: counter
        labels: [replica]
      paceline_prefix_cache_hits_total:
        type: counter
        labels: [replica]
      paceline_rounds_total:
        type: counter
        labels: [mode, replica]
      paceline_spec_decode_num_drafts_total:
        type: counter
        labels: [replica]
      paceline_spec_decode_num_draft_tokens_total:
        type: counter
        labels: [replica]
      paceline_spec_decode_num_accepted_tokens_total:
        type: counter
        labels: [replica]
      paceline_spec_decode_num_draft_tokens_per_pos_total:
        type: counter
        labels: [position, replica]
      paceline_spec_decode_num_accepted_tokens_per_pos_total:
        type: counter
        labels: [position, replica]
      paceline_draft_deadlines_missed_total:
        type: counter
        labels: [replica]
      paceline_link_seconds_count:
        type: summary
        labels: [replica]
      paceline_link_seconds_sum:
        type: summary
        labels: [replica]
      paceline_drafter_requests:
        type: gauge
        labels: [replica]
      paceline_drafter_busy_seconds_total:
        type: counter
        labels: [replica]
      paceline_time_to_first_token_seconds_bucket:
        type: histogram
        labels: [le, replica]
      paceline_time_to_first_token_seconds_count:
        type: histogram
        labels: [replica]
      paceline_time_to_first_token_seconds_sum:
        type: histogram
        labels: [replica]
      paceline_request_time_per_output_token_seconds_bucket:
        type: histogram
        labels: [le, replica]
      paceline_request_time_per_output_token_seconds_count:
        type: histogram
        labels: [replica]
      paceline_request_time_per_output_token_seconds_sum:
        type: histogram
        labels: [replica]
      paceline_e2e_request_latency_seconds_bucket:
        type: histogram
        labels: [le, replica]
      paceline_e2e_request_latency_seconds_count:
        type: histogram
        labels: [replica]
      paceline_e2e_request_latency_seconds_sum:
        type: histogram
        labels: [replica]
      paceline_request_success_total:
        type: counter
        labels: [finished_reason, replica]
      paceline_failovers_total:
        type: counter
        labels: [replica]
      paceline_num_streams:
        type: gauge
        labels: [replica]
