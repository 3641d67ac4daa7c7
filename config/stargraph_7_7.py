# The star graph G(7,7) at the settings of NextLat's paper. For a GPU; --model switches the objective.
# Its other two graphs, with d arms of l nodes, are G(2,10) and G(5,5):
#   --stargraph_degree=d --stargraph_path_length=l, and l - 2 for --nextlat_horizon and --mtp_horizon
out_dir = "out-stargraph-7-7"
dataset = "stargraph"
stargraph_degree = 7
stargraph_path_length = 7
stargraph_max_nodes = 100
stargraph_fixed_graphs = 200_000

model = "nextlat"
nextlat_horizon = 5
mtp_heads = "parallel"
mtp_horizon = 5
n_layer = 12
n_head = 6
n_embd = 384

batch_size = 512
gradient_accumulation_steps = 1
max_iters = 20_000
learning_rate = 5e-4
decay_lr = False
weight_decay = 0.1

eval_interval = 500
eval_iters = 0
log_interval = 50
print_samples = True
