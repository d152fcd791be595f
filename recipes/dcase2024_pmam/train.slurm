#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=3
#SBATCH --gpus-per-node=3
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

# On that signal, two minutes before the time limit, the run requeues its job, and then continues from its last epoch.
# Every node must see the data, the cache and the run.
export PMAM_CACHE="$PWD/cache"
# Batches are per GPU. Six of these make the paper's 18 in pretraining, and 24 in fine-tuning.
srun --kill-on-bad-exit=1 python train_pretrained.py --pmam pmam --gpus 3 runtime.nodes=2 pretrain.batch_size=3 \
    'finetune.batch={strong: 1, synth: 1, weak: 1, unlabeled: 1, maestro: 1}'
