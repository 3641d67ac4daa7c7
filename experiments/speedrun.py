# What does each part of arch_speedrun.py buy? Each arm leaves one out, and the last all three.
#   python compare.py --experiment=experiments/speedrun.py --dataset=my_text.txt --out_dir=out-parts
config = "config/speedrun_cpu.py"
keys = dict(batch_size=8, max_iters=100, eval_interval=0, eval_iters=24, dtype="float32")

arms: dict[str, dict] = {
    "all parts": dict(),
    "no convolutions": dict(conv_taps=0),
    "no bigram table": dict(bigram_rows=0),
    "no value embeddings": dict(value_embeddings=False),
    "none": dict(arch="llama"),
}
seeds = range(5)
