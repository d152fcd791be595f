extends: [bigru, parts/laptop_crnn.yaml]
model: {recurrent_layers: 2, recurrent_width: 128}
