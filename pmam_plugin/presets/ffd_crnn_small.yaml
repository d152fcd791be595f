extends: [ffd_crnn, parts/laptop_crnn.yaml]
model:
  cnn: {channels: [8, 16, 32, 64, 64, 64, 128]}
