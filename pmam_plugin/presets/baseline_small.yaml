extends: [baseline, parts/laptop_crnn.yaml]
