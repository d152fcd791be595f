# For `pmam_plugin.pretrain`, whose module may have no pretrained weights. The rest is the defaults in config/.
pretrain:
  lora: null
  backbone_rate: 2.0e-4
  prototypes: {pca: 32}  # it centres the means, whose cosines would otherwise all be near 1
