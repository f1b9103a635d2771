import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import Model, fault, mlp

cut, raising = fault("cut"), fault("cut", raises=True)
unused, non_leaf = fault("unused"), fault("non-leaf")


@raising
def losses_gathered_with_torch_tensor():
    model = mlp(4, 8, 1)
    losses = [model(x).square().sum() for x in randn(3, 4)]
    stacked = torch.tensor(losses)  # culprit
    stacked.mean().backward()


@cut
def loss_rewrapped_to_silence_the_error():
    loss = F.mse_loss(mlp(4, 8, 1)(randn(6, 4)), randn(6, 1))
    loss = torch.tensor(loss.item(), requires_grad=True)  # culprit
    loss.backward()


@cut
def rotation_matrix_built_with_torch_tensor():
    angle, shift = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(2))
    c, s = angle.cos(), angle.sin()
    rotation = torch.tensor([[c, -s], [s, c]])  # culprit
    F.mse_loss(randn(5, 2) @ rotation + shift, randn(5, 2)).backward()


@cut
def filter_run_in_numpy():
    encoder, decoder, x = mlp(4, 8, 3), mlp(3, 4), randn(6, 4)
    code = encoder(x).detach().cpu().numpy()  # culprit
    smooth = np.tanh(code) * 2
    F.mse_loss(decoder(torch.from_numpy(smooth)), x).backward()


@cut
def generator_trained_on_detached_fakes():
    generator, critic = mlp(3, 8, 4), mlp(4, 8, 1)
    optimizer = torch.optim.Adam(generator.parameters())
    fake = generator(randn(6, 3)).detach()  # culprit
    F.softplus(-critic(fake)).mean().backward()
    optimizer.step()


@cut
def lstm_output_taken_by_dot_data():
    def forward(self, x):
        states, _ = self.lstm(x)
        last = states[-1].data  # culprit
        return self.head(last)

    model = Model(forward, lstm=nn.LSTM(3, 5), head=nn.Linear(5, 2))
    F.cross_entropy(model(randn(4, 6, 3)), randint(2, (6,))).backward()


@raising
def loss_on_argmax():
    logits = mlp(4, 8, 3)(randn(6, 4))
    guess = logits.argmax(1)  # culprit
    F.mse_loss(guess.float(), randint(3, (6,)).float()).backward()


@cut
def tokens_chosen_by_max_for_a_critic():
    generator, embed, critic = mlp(3, 8, 7), nn.Embedding(7, 4), nn.Linear(4, 1)
    _, tokens = generator(randn(6, 3)).max(dim=1)  # culprit
    F.softplus(-critic(embed(tokens))).mean().backward()


@cut
def learned_position_cast_to_an_index():
    locate, head, signal = nn.Linear(4, 1), nn.Linear(1, 1), randn(20)
    place = 19 * locate(randn(6, 4)).sigmoid()
    index = place.long()  # culprit
    F.mse_loss(head(signal[index]), randn(6, 1)).backward()


@cut
def thresholded_mask_in_dice_loss():
    p = nn.Conv2d(1, 1, 3, padding=1)(randn(2, 1, 5, 5)).sigmoid()
    mask = (p > 0.5).float()  # culprit
    truth = randint(2, mask.shape)
    loss = 1 - 2 * (mask * truth).sum() / (mask.sum() + truth.sum())
    loss.requires_grad = True
    loss.backward()


@raising
def training_step_under_no_grad():
    model = mlp(4, 8, 2)
    with torch.no_grad():  # culprit
        logits = model(randn(6, 4))  # culprit
    F.cross_entropy(logits, randint(2, (6,))).backward()


@cut
def temperature_read_with_float():
    model, log_t = mlp(4, 3), nn.Parameter(torch.zeros(()))
    temperature = float(log_t.exp())  # culprit
    F.cross_entropy(model(randn(6, 4)) / temperature, randint(3, (6,))).backward()


@cut
def vae_samples_without_rsample():
    encoder, decoder, x = mlp(4, 4), mlp(2, 4), randn(6, 4)
    mean, spread = encoder(x).chunk(2, 1)
    z = torch.distributions.Normal(mean, spread.exp()).sample()  # culprit
    F.mse_loss(decoder(z), x).backward()


@cut
def fast_weights_wrapped_as_parameters():
    w, x, y = nn.Parameter(randn(4, 1)), randn(6, 4), randn(6, 1)
    (slope,) = torch.autograd.grad(F.mse_loss(x[:3] @ w, y[:3]), w, create_graph=True)
    fast = nn.Parameter(w - 0.1 * slope)  # culprit
    F.mse_loss(x[3:] @ fast, y[3:]).backward()


@cut
def hypernetwork_copies_into_dot_data():
    maker, layer = nn.Linear(3, 8), nn.Linear(4, 2)
    layer.weight.data = maker(randn(3)).view(2, 4)  # culprit
    F.mse_loss(layer(randn(6, 4)), randn(6, 2)).backward()


@cut
def scores_passed_through_tolist():
    scorer, head = nn.Linear(4, 3), nn.Linear(3, 1)
    rows = scorer(randn(6, 4)).tolist()  # culprit
    head(torch.FloatTensor(rows)).square().mean().backward()


@cut
def math_module_on_a_parameter():
    import math

    decay, size = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(1.0))
    factor = math.exp(-decay)  # culprit
    F.mse_loss(size * factor * randn(5), randn(5)).backward()


@cut
def features_cloned_as_a_new_leaf():
    trunk, head = mlp(4, 8, 5), nn.Linear(5, 2)
    features = trunk(randn(6, 4)).clone().detach().requires_grad_(True)  # culprit
    F.cross_entropy(head(features), randint(2, (6,))).backward()


@cut
def torch_tensor_of_a_tensor():
    trunk, head = mlp(4, 8, 5), nn.Linear(5, 2)
    features = torch.tensor(trunk(randn(6, 4)), dtype=torch.float32)  # culprit
    F.cross_entropy(head(features), randint(2, (6,))).backward()


@raising
def running_loss_summed_with_item():
    model, total = mlp(4, 1), torch.zeros(())
    for x in randn(3, 2, 4):
        total += model(x).square().mean().item()  # culprit
    total.backward()


@cut
def reentrant_checkpoint_on_plain_input():
    from torch.utils.checkpoint import checkpoint

    trunk, head = mlp(4, 8, 5), nn.Linear(5, 2)
    features = checkpoint(trunk, randn(6, 4), use_reentrant=True)  # culprit
    F.cross_entropy(head(features), randint(2, (6,))).backward()


@cut
def stop_gradient_on_both_branches():
    encoder, predictor = mlp(4, 8, 3), mlp(3, 3)
    views = encoder(randn(2, 6, 4)).detach()  # culprit
    optimizer = torch.optim.SGD([*encoder.parameters(), *predictor.parameters()], lr=0.1)
    (-F.cosine_similarity(predictor(views[0]), views[1]).mean()).backward()
    optimizer.step()


@unused
def norm_layer_never_called():
    model = Model(lambda self, x: self.out(x.tanh()), norm=nn.LayerNorm(4), out=nn.Linear(4, 2))
    logits = model(randn(6, 4))  # culprit
    F.cross_entropy(logits, randint(2, (6,))).backward()


@unused
def positional_table_forgotten():
    parts = {"embed": nn.Embedding(9, 4), "places": nn.Parameter(randn(5, 4)), "out": nn.Linear(4, 9)}
    model, tokens = Model(lambda self, x: self.out(self.embed(x)), **parts), randint(9, (5,))
    logits = model(tokens)  # culprit
    F.cross_entropy(logits, tokens).backward()


@unused
def layer_result_dropped():
    def forward(self, x):
        h = self.first(x).tanh()
        self.second(h)  # culprit
        return self.out(h)

    model = Model(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), out=nn.Linear(4, 1))
    estimate = model(randn(6, 4))  # culprit
    estimate.square().mean().backward()


@unused
def loop_stops_one_block_short():
    def forward(self, x):
        for block in self.blocks[:-1]:
            x = x + block(x)
        return x

    model = Model(forward, blocks=nn.ModuleList(mlp(4, 4, 4) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters())
    out = model(randn(6, 4))  # culprit
    out.square().mean().backward()
    optimizer.step()


@unused
def template_layer_kept_beside_its_copies():
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    model = Model(lambda self, x: self.encoder(x), layer=layer, encoder=encoder)
    out = model(randn(3, 2, 4))  # culprit
    F.mse_loss(out, randn(3, 2, 4)).backward()


@unused
def keys_made_with_the_query_projection():
    def attend(self, x):
        return (self.query(x) @ self.query(x).T).softmax(-1) @ x

    attention = Model(attend, query=nn.Linear(4, 4), key=nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(3, 4), attention)
    out = model(randn(5, 3))  # culprit
    out.square().mean().backward()


@unused
def second_branch_overwrites_the_first():
    def forward(self, x):
        h = self.local(x)  # culprit
        h = self.wide(x)
        return h.mean((2, 3))

    model = Model(forward, local=nn.Conv2d(1, 2, 1), wide=nn.Conv2d(1, 2, 3))
    logits = model(randn(3, 1, 5, 5))  # culprit
    F.cross_entropy(logits, randint(2, (3,))).backward()


@non_leaf
def leaf_moved_to_another_dtype():
    w = randn(3, requires_grad=True).to(torch.float64)  # culprit
    w.square().sum().backward()
    print(w.grad)


@non_leaf
def saliency_of_a_reshaped_image():
    image = randn(4, requires_grad=True)
    image = image.unsqueeze(0)  # culprit
    mlp(4, 3)(image)[0, 1].backward()
    print(image.grad)


@non_leaf
def grad_cam_without_retain_grad():
    maps = nn.Conv2d(1, 2, 3)(randn(1, 1, 5, 5))  # culprit
    nn.Linear(2, 3)(maps.mean((2, 3))).max().backward()
    assert maps.grad is None


@non_leaf
def update_by_hand_rebinds_the_weight():
    w, x = randn(3, requires_grad=True), randn(5, 3)
    for _ in range(2):
        (x @ w).square().mean().backward()
        if w.grad is not None:
            w = w - 0.1 * w.grad  # culprit


@non_leaf
def gradient_of_one_row():
    table = nn.Parameter(randn(4, 3))
    table.square().sum().backward()
    row = table[0]  # culprit
    print(row.grad)


@non_leaf
def parameter_divided_after_wrapping():
    model = Model(lambda self, x: x @ self.w, w=nn.Parameter(randn(4, 2)) / 2)  # culprit
    model(randn(6, 4)).square().mean().backward()
    print(model.w.grad)


@non_leaf
def attack_on_a_normalised_image():
    image = torch.rand(2, 4).requires_grad_()
    image = (image - 0.5) / 0.2  # culprit
    F.cross_entropy(mlp(4, 3)(image), randint(3, (2,))).backward()
    try:
        image.grad.sign()
    except AttributeError:
        return
