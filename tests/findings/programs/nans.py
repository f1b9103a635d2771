import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from nbtensor.common.torch_versions import CLAMP_PASSES_ON_BOUND

from . import fault, mlp

forward, backward = fault("nan-forward"), fault("nan-backward")


@forward
def vae_variance_overflows():
    encoder = nn.Linear(4, 4)
    mean, log_var = encoder(400 * randn(8, 4)).chunk(2, dim=1)
    variance = log_var.exp()  # culprit
    kl = 0.5 * (variance + mean**2 - 1 - log_var).sum()
    kl.backward()


@forward
def softmax_by_hand_overflows():
    logits = nn.Linear(4, 3)(500 * randn(8, 4))
    raised = torch.exp(logits)  # culprit
    p = raised / raised.sum(1, keepdim=True)
    F.mse_loss(p, torch.rand(8, 3)).backward()


@forward
def mean_of_no_positives():
    errors = nn.Linear(4, 1)(randn(8, 4)).squeeze(1) ** 2
    positive = torch.zeros(8, dtype=torch.bool)
    hits = errors[positive].mean()  # culprit
    (hits + errors[~positive].mean()).backward()


@forward
def every_target_ignored():
    logits = nn.Linear(4, 3)(randn(5, 4))
    loss = F.cross_entropy(logits, torch.full((5,), -100))  # culprit
    loss.backward()


@forward
def constant_feature_standardised():
    table = randn(8, 4)
    table[:, 2] = 1.0
    scaled = (table - table.mean(0)) / table.std(0)  # culprit
    F.mse_loss(mlp(4, 8, 1)(scaled), randn(8, 1)).backward()


@forward
def entropy_of_masked_actions():
    logits = nn.Linear(4, 3)(randn(5, 4)).masked_fill(torch.tensor([False, True, False]), -torch.inf)
    log_p = logits.log_softmax(1)
    terms = log_p.exp() * log_p  # culprit
    terms.sum(1).mean().backward()


@forward
def attention_row_fully_masked():
    x = nn.Linear(4, 4)(randn(3, 4))
    scores = (x @ x.T).masked_fill(torch.ones(3, 3).triu().bool(), -torch.inf)
    weights = scores.softmax(-1)  # culprit
    (weights @ x).square().mean().backward()


@forward
def negative_base_to_a_fractional_power():
    image = nn.Conv2d(1, 1, 3)(randn(2, 1, 6, 6))
    corrected = image ** (1 / 2.2)  # culprit
    F.l1_loss(corrected, torch.rand(2, 1, 4, 4)).backward()


@forward
def half_precision_sum_of_squares():
    w = torch.ones(4, dtype=torch.float16, requires_grad=True)
    gap = w * torch.tensor([300.0, 2, 1, 5], dtype=torch.float16)
    squares = gap * gap  # culprit
    squares.float().mean().backward()


@forward
def missing_value_in_the_data():
    table = torch.tensor([[1.0, 2.0], [float("nan"), 0.5]])  # culprit
    hidden = nn.Linear(2, 3)(table)  # culprit
    hidden.tanh().sum().backward()


@forward
def kl_div_given_a_negative_target_log():
    student = nn.Linear(4, 3)(randn(5, 4)).log_softmax(1)
    teacher = randn(5, 3).log_softmax(1)
    loss = F.kl_div(student, teacher, reduction="batchmean")  # culprit
    loss.backward()


@forward
def nan_loss_and_no_backward():
    rate = nn.Linear(4, 1)(9 * randn(8, 4))
    log_rate = rate.log()  # culprit
    loss = (rate - 2 * log_rate).mean()
    print(loss.item())


@forward
def log_of_zero_at_the_second_step():
    scale = nn.Parameter(torch.tensor(0.5))
    optimizer = torch.optim.SGD([scale], lr=1.0)
    for _ in range(3):
        optimizer.zero_grad()
        log_scale = scale.log()  # culprit
        loss = log_scale + 0.01 / scale**2
        loss.backward()
        optimizer.step()


@fault("nan-forward", raises=True)
def bce_refuses_nan_probabilities():
    score = nn.Linear(4, 1)(9 * randn(8, 4))
    root = score.sqrt()  # culprit
    F.binary_cross_entropy(root.sigmoid(), torch.ones(8, 1)).backward()


@backward
def angle_between_equal_directions():
    a = torch.tensor([[1.0, 0.0], [0.6, 0.8]], requires_grad=True)
    cosine = (a * torch.tensor([1.0, 0.0])).sum(1)
    cosine = cosine.clamp(-1, 1) if CLAMP_PASSES_ON_BOUND else cosine  # else the clamp would cure it
    angle = torch.acos(cosine)  # culprit
    angle.mean().backward()


@backward
def rmse_of_a_perfect_fit():
    w = torch.ones(3, requires_grad=True)
    error = F.mse_loss(2 * w, torch.full((3,), 2.0))
    loss = torch.sqrt(error)  # culprit
    loss.backward()


@backward
def softplus_by_hand_with_where():
    x = nn.Linear(2, 4)(300 * randn(6, 2))
    soft = torch.log1p(torch.exp(x))  # culprit
    torch.where(x > 20, x, soft).mean().backward()


@backward
def missing_targets_masked_after_the_square():
    target = torch.tensor([1.0, float("nan"), 2.0])
    gap = nn.Linear(4, 1)(randn(3, 4)).squeeze(1) - target
    squares = gap**2  # culprit
    squares[~target.isnan()].mean().backward()


@backward
def nan_to_num_after_a_division():
    counts = nn.Linear(3, 2)(randn(4, 3)) * torch.tensor([[1.0], [0], [1], [1]])
    total = counts.abs().sum(1, keepdim=True)
    shares = counts / total  # culprit
    shares.nan_to_num().square().sum().backward()


@backward
def signed_root_of_relu_features():
    features = F.relu(nn.Linear(4, 6)(randn(5, 4))) * torch.rand(6)
    gate = nn.Parameter(torch.ones(6))
    pooled = (features * gate).pow(0.5)  # culprit
    pooled.sum().backward()


@backward
def focal_loss_with_a_small_gamma():
    p = torch.sigmoid(nn.Parameter(torch.tensor([30.0, 0.2, -1.0])))
    focus = (1 - p) ** 0.5  # culprit
    (-focus * p.log()).mean().backward()


@backward
def spectrum_magnitude_of_silence():
    gain = nn.Parameter(torch.ones(16))
    spectrum = torch.fft.rfft(gain * torch.zeros(2, 16))
    magnitude = torch.sqrt(spectrum.real**2 + spectrum.imag**2)  # culprit
    F.l1_loss(magnitude, torch.rand(2, 9)).backward()


@backward
def eigenvectors_of_repeated_eigenvalues():
    scale = nn.Parameter(torch.ones(3))
    _, vectors = torch.linalg.eigh(torch.diag(scale))  # culprit
    (vectors * randn(3, 3)).sum().backward()


@backward
def logsumexp_of_an_impossible_state():
    scores = nn.Parameter(randn(2, 3)) + torch.tensor([[0.0], [-torch.inf]])
    alpha = torch.logsumexp(scores, 1)  # culprit
    torch.logsumexp(alpha, 0).backward()


@backward
def nan_gradient_spoils_the_next_step():
    points = nn.Parameter(randn(4, 2))
    optimizer = torch.optim.Adam([points])
    for _ in range(3):
        optimizer.zero_grad()
        squared = (points[:, None] - points).square().sum(-1)
        distances = squared.sqrt()  # culprit
        distances.mean().backward()
        optimizer.step()


@fault("nan-backward", raises=True)
def anomaly_mode_stops_the_pass():
    w = torch.zeros(3, requires_grad=True)
    with torch.autograd.detect_anomaly():
        length = (w * w).sum().sqrt()  # culprit
        length.backward()


@backward
def gradient_penalty_norm_by_hand():
    critic, x = mlp(3, 4, 1), randn(5, 3, requires_grad=True)
    (slope,) = torch.autograd.grad((critic(x) * randint(2, (5, 1))).sum(), x, create_graph=True)
    size = torch.sqrt((slope**2).sum(1))  # culprit
    ((size - 1) ** 2).mean().backward()


@backward
def hook_normalises_a_zero_gradient():
    w = nn.Parameter(randn(3))
    hidden = w * 2  # culprit
    hidden.register_hook(lambda grad: grad / grad.norm())
    (hidden * torch.zeros(3)).sum().backward()


@backward
def seed_holds_a_nan():
    w = nn.Parameter(randn(2))
    scores = w.tanh()  # culprit
    scores.backward(torch.tensor([1.0, torch.nan]))


@backward
def finite_contributions_overflow_in_their_sum():
    w = nn.Parameter(torch.full((1,), 1e-3, dtype=torch.float16))
    hidden = w.clone()  # culprit
    (hidden * 40_000 + hidden * 40_000).sum().backward()
