extends: [crnn, parts/laptop_crnn.yaml]
