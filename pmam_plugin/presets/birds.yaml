# `small` without its self-training, times a context network on BirdNET. docs/birds.md describes it.
extends: small
partner: {extends: birds_quick}
finetune: {self_training: false}
