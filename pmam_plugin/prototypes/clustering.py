"""Models with `fit(frames)`, `posterior(frames)` and `means`. Their state is plain arrays."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.config.settings import PrototypeSettings
from pmam_plugin.errors import InputError, TrainingError
from pmam_plugin.models.storage import read_weights
from pmam_plugin.registry import Registry

CPU_ROWS, GPU_ROWS, COLUMNS = 1024, 32_768, 32  # handled at a time, which bounds the temporaries


class KMeans(nn.Module):
    """Lloyd's algorithm from a k-means++ start. Its posteriors are one-hot."""

    means: Tensor

    def __init__(self, count: int, width: int, max_iterations: int = 100) -> None:
        super().__init__()
        self.max_iterations = max_iterations
        self.register_buffer("means", torch.zeros(count, width))

    def fit(self, frames: Tensor) -> None:
        """Fit to `frames[N,D]`."""
        from sklearn.cluster import kmeans_plusplus

        with warnings.catch_warnings(action="ignore"):
            seed = int(torch.randint(2**31, ()))
            _, chosen = kmeans_plusplus(frames[:20_000].cpu().numpy(), len(self.means), random_state=seed)
        self.means.copy_(frames[chosen])
        settled = 1e-4 * frames.var(0).mean()
        for _ in range(self.max_iterations):
            members = self.posterior(frames)
            sizes = members.sum(0)[:, None]
            previous = self.means
            self.means = torch.where(sizes > 0, members.T @ frames / sizes, previous)
            if (self.means - previous).square().sum() <= settled:
                break

    def posterior(self, frames: Tensor) -> Tensor:
        """`frames[...,D]` to `[...,K]`."""
        nearest = (frames @ self.means.T - self.means.square().sum(1) / 2).argmax(-1)
        return F.one_hot(nearest, len(self.means)).to(frames.dtype)


class GaussianMixture(nn.Module):
    """Full covariances, fitted by EM from a k-means start. `posterior` is equation 2 of the paper."""

    TOLERANCE = 1e-3  # on the mean log-likelihood, as in scikit-learn
    RIDGE = 1e-4  # of the mean variance; layer-normed features have a direction with none
    NEGLIGIBLE = 1e-6  # posteriors are nearly one-hot, so most frames add nothing to most covariances

    means: Tensor
    log_priors: Tensor
    whiteners: Tensor  # [K,D,D]; (frame - mean) @ whitener has unit covariance

    def __init__(self, count: int, width: int, max_iterations: int = 100) -> None:
        super().__init__()
        self.max_iterations = max_iterations
        self.register_buffer("means", torch.zeros(count, width))
        self.register_buffer("log_priors", torch.zeros(count))
        self.register_buffer("whiteners", torch.zeros(count, width, width))

    def fit(self, frames: Tensor) -> None:
        """Fit to `frames[N,D]`."""
        start = KMeans(*self.means.shape).to(frames.device)
        start.fit(frames)
        ridge = self.RIDGE * frames.var(0).mean().item() + 1e-12
        self._maximise(frames, start.posterior(frames), ridge)
        previous = -math.inf
        for _ in range(self.max_iterations):
            joint = self.log_joint(frames)
            self._maximise(frames, joint.softmax(1), ridge)
            likelihood = joint.logsumexp(1).double().mean().item()
            if abs(likelihood - previous) < self.TOLERANCE:
                break
            previous = likelihood

    def posterior(self, frames: Tensor) -> Tensor:
        """`frames[...,D]` to `[...,K]`."""
        rows = frames.reshape(-1, frames.shape[-1])
        return self.log_joint(rows).softmax(1).reshape(*frames.shape[:-1], len(self.means))

    def log_joint(self, frames: Tensor) -> Tensor:
        """log p(prototype) + log p(frame | prototype), `[N,K]`."""
        log_determinants = self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)
        constants = self.log_priors + log_determinants - frames.shape[1] * math.log(2 * math.pi) / 2
        return constants - self._distances(frames) / 2

    def _distances(self, frames: Tensor) -> Tensor:
        """Squared Mahalanobis distances. The whiteners are upper triangular, so their zero blocks are skipped."""
        count, width = self.means.shape
        centre = self.log_priors.exp() @ self.means  # taken off first, so that little cancels below
        offsets = ((centre - self.means)[:, None] @ self.whiteners)[:, 0]
        chunks = (frames - centre).split(CPU_ROWS if frames.is_cpu else GPU_ROWS)
        distances = frames.new_zeros(len(frames), count)
        for start in range(0, width, COLUMNS):
            stop = start + COLUMNS
            side_by_side = self.whiteners[:, :stop, start:stop].transpose(0, 1).flatten(1)
            offset = offsets[:, start:stop].flatten()
            whitened = (torch.addmm(offset, rows[:, :stop], side_by_side).unflatten(1, (count, -1)) for rows in chunks)
            distances += torch.cat([torch.linalg.vector_norm(rows, dim=2) for rows in whitened]).square()
        return distances

    def _maximise(self, frames: Tensor, posterior: Tensor, ridge: float) -> None:
        sizes = posterior.sum(0) + 1e-10
        self.log_priors.copy_((sizes / sizes.sum()).log())
        self.means.copy_(posterior.T @ frames / sizes[:, None])
        identity = torch.eye(frames.shape[1], dtype=torch.float64, device=frames.device)
        for k, shares in enumerate(posterior.T):
            members = shares > self.NEGLIGIBLE
            spread = (frames[members] - self.means[k]) * shares[members, None].sqrt()
            covariance = (spread.T @ spread).double() / sizes[k]
            # The second term covers the rounding of a prototype far wider than the corpus.
            root = torch.linalg.cholesky(covariance + identity * (ridge + 1e-5 * covariance.diagonal().mean()))
            self.whiteners[k] = torch.linalg.solve_triangular(root, identity, upper=False).T


PROTOTYPE_MODELS: Registry[Callable[[int, int, int], KMeans | GaussianMixture]] = Registry(
    "prototype_models", gmm=GaussianMixture, kmeans=KMeans
)


class Prototypes(nn.Module):
    """Prototypical distribution modelling (section III-A of the paper), by default with equation 1's Gaussian mixture.

    `posterior` gives equation 2's pseudo labels, and `means` are the μ of equation 3. A PCA may come first.

    Args:
        settings: Which model, with how many prototypes K.
        width: The width D of the frames.
    """

    centre: Tensor
    axes: Tensor | None

    def __init__(self, settings: PrototypeSettings, width: int) -> None:
        super().__init__()
        kept = min(settings.pca or width, width)
        self.model = PROTOTYPE_MODELS[settings.name](settings.count, kept, settings.max_iterations)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, kept) if settings.pca else None)

    @classmethod
    def load(cls, path: str | Path, settings: PrototypeSettings) -> "Prototypes":
        """Read a run's prototypes.safetensors, which was fitted with those settings."""
        state = read_weights(Path(path))
        prototypes = cls(settings, len(state["centre"]))
        prototypes.load_state_dict(state)
        return prototypes

    @property
    def means(self) -> Tensor:
        """`[K,D]`, or `[K,pca]` after a PCA."""
        return self.model.means

    def fit(self, frames: Tensor) -> None:
        """Fit to `frames[...,D]`."""
        frames = frames.reshape(-1, frames.shape[-1])
        if len(frames) < len(self.means):
            raise InputError(f"{len(frames)} frames are too few for {len(self.means)} prototypes.")
        if not frames.isfinite().all():
            raise TrainingError("The encoder's features are not finite. Check its weights and learning rates.")
        if self.axes is not None:
            self.centre.copy_(frames.mean(0))
            self.axes.copy_(torch.linalg.eigh(frames.T.cov().double()).eigenvectors[:, -self.axes.shape[1] :])
        self.model.fit(self._project(frames))

    def posterior(self, frames: Tensor) -> Tensor:
        """Each prototype's probability `[...,K]` for `frames[...,D]`."""
        rows = self._project(frames.reshape(-1, frames.shape[-1]))  # a plugin's model need only take `[N,D]`
        return self.model.posterior(rows).reshape(*frames.shape[:-1], len(self.means))

    def _project(self, frames: Tensor) -> Tensor:
        return frames if self.axes is None else (frames - self.centre) @ self.axes
