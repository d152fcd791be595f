seed: 42
classes: null
max_clips: null
embeddings: null
start_from: null
model:
  architecture: pmam
  backbone:
    name: tiny
    weights: null
    options:
      width: 4
      layers: 1
  feature_norm: position
  embed_once: true
  feature_dropout: 0.0
  tagging_branch: true
  pooling_heads: 2
  cnn: null
  width: 8
  frame_length: 0.04
  context:
    name: transformer_xl
    blocks: 1
    heads: 2
    mlp_ratio: 1.0
    convolution_frames: 0
  local_windows: null
mixtures:
  per_clip:
    strong: 1
  speed: 1.5
  equaliser_db: 15.0
pretrain:
  epochs: 1
  steps_per_epoch: 2
  warmup_epochs: 0.0
  warmup: linear
  decay_epochs: 3.0
  decay: gaussian
  rate: 0.002
  weight_decay: 0.0001
  max_gradient_norm: null
  iterations: 1
  backbone_rate: 0.001
  batch_size: 2
  target: prototypes
  prototypes:
    name: gmm
    count: 3
    sample_frames: 60
    pca: 3
    max_iterations: 100
  mask:
    ratio: 0.5
    block: 0.2
    random_share: 0.0
    kept_share: 0.0
  lora:
    blocks: 4
    rank: 8
    alpha: 1.0
  cache_frozen: false
  predictor_layers: 1
  objective: prototype_bce
  temperature: 0.1
  tagging_weight: 0.1
  augment:
    shift: 0.9
    mixup: 0.5
    mixup_beta:
    - 10.0
    - 0.5
    mixup_domain: log
    mixup_unlabelled: true
    filter_shape: step
    filter_db: 4.0
    filter_bands:
    - 2
    - 4
    filter_min_bins: 4
    warp: 0.02
finetune:
  batch:
    strong: 2
    synth: 0
    weak: 6
    unlabeled: 1
    maestro: 4
  head:
    epochs: 0
    steps_per_epoch: 40
    warmup_epochs: 0.0
    warmup: linear
    decay_epochs: 0.0
    decay: gaussian
    rate: 0.005
    weight_decay: 0.0001
    max_gradient_norm: null
    consistency: 2.0
    ramp: linear
    ramp_epochs: 2.0
  full:
    epochs: 2
    steps_per_epoch: 2
    warmup_epochs: 1.0
    warmup: linear
    decay_epochs: 6.0
    decay: gaussian
    rate: 0.0015
    weight_decay: 0.0001
    max_gradient_norm: null
    consistency: 2.0
    ramp: sigmoid
    ramp_epochs: 5.0
    classifier_rate: 0.0015
    backbone_rate: 0.0005
    top_blocks: 4
    top_blocks_factor: 1.0
  ema: 0.98
  teacher_dropout: false
  weak_weight: 0.5
  weak_from_strong: true
  weak_consistency_weight: 0.5
  tagging_weight: 2.0
  augment:
    shift: 0.9
    mixup: 0.5
    mixup_beta:
    - 10.0
    - 0.5
    mixup_domain: log
    mixup_unlabelled: true
    filter_shape: step
    filter_db: 4.0
    filter_bands:
    - 2
    - 4
    filter_min_bins: 4
    warp: 0.02
  two_stage: false
  self_training: false
  validate_every: 1
decode:
  temperature: 0.5
  clip_score: multiply
  clip_threshold: 0.0
postprocess:
  median:
    tune: false
    grid: {}
    fixed: {}
  sebb:
    tune: false
    grid: {}
    fixed: {}
report: false
runtime:
  gpus: 0
  cpu_processes: 1
  nodes: 1
  precision: fp32
  compile: null
  cuda_graph: true
  accumulate: 1
  workers: null
  inference_batch: 32
  energy_country: null
  cache_dir: null
