import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn import mixture

from pmam_plugin.config.settings import PrototypeSettings
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.errors import InputError, TrainingError
from pmam_plugin.prototypes.clustering import GaussianMixture, Prototypes
from pmam_plugin.prototypes.diagnosis import count_alive


def blobs(width=5, spread=2.0, size=400):
    parts = [
        torch.randn(size, width) @ torch.randn(width, width) / width**0.5 + spread * torch.randn(width)
        for _ in range(3)
    ]
    return torch.cat(parts)


@pytest.mark.parametrize("width", [5, 150])
def test_the_posterior_is_equation_2(width):
    frames = torch.randn(2000, width)
    model = GaussianMixture(3, width, 3)
    model.fit(frames)
    covariances = torch.linalg.inv(model.whiteners.double() @ model.whiteners.double().mT).numpy()
    densities = [
        multivariate_normal(mean, cov).pdf(frames[:200]) for mean, cov in zip(model.means, covariances, strict=True)
    ]
    joint = model.log_priors.exp().numpy() * np.stack(densities, 1)
    np.testing.assert_allclose(model.posterior(frames[:200]), joint / joint.sum(1, keepdims=True), atol=1e-3)


def test_em_reaches_scikit_learns_likelihood():
    frames, model = blobs(), GaussianMixture(3, 5)
    model.fit(frames)
    theirs = mixture.GaussianMixture(3, reg_covar=1e-4 * frames.var(0).mean().item(), n_init=3, random_state=0)
    expected = theirs.fit(frames.double().numpy()).score(frames.double().numpy())
    assert model.log_joint(frames).logsumexp(1).mean().item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["gmm", "kmeans"])
@pytest.mark.parametrize("pca", [None, 3])
def test_separate_clusters_get_their_own_prototypes(name, pca):
    frames, prototypes = blobs(8, spread=10), Prototypes(PrototypeSettings(name=name, count=3, pca=pca), 8)
    prototypes.fit(frames)
    labels = prototypes.posterior(frames).argmax(1).view(3, -1)
    assert sorted(row.unique().tolist() for row in labels) == [[0], [1], [2]]
    assert prototypes.means.shape == (3, pca or 8)
    for model, rows in ((prototypes, frames), (prototypes.model, torch.randn(1200, pca or 8))):
        assert torch.equal(model.posterior(rows.view(3, 400, -1)), model.posterior(rows).view(3, 400, 3))


def test_fewer_frames_than_dimensions_and_constant_features_stay_finite():
    for frames in (torch.nn.functional.layer_norm(torch.randn(40, 200), [200]), torch.ones(40, 200)):
        prototypes = Prototypes(PrototypeSettings(count=4), 200)
        prototypes.fit(frames)
        torch.testing.assert_close(prototypes.posterior(frames).sum(1), torch.ones(40))


def test_pseudo_labels_take_a_byte_and_stay_soft(tmp_path):
    posteriors = torch.randn(5, 20, 4).softmax(-1)
    ShardedArrays(tmp_path, "pseudo").write(posteriors.split(2), 5)
    stored = np.load(tmp_path / "pseudo-0.npy")
    assert stored.itemsize == 1
    np.testing.assert_allclose(stored / 255, posteriors, atol=0.002)


def test_arrays_that_would_not_fit_the_disk_are_refused_before_any_is_written(tmp_path):
    with pytest.raises(InputError, match=r"stores 2000000\.0 GB"):
        ShardedArrays(tmp_path, "tokens").write([torch.zeros(2, 10, 100)], 10**12)
    assert not (tmp_path / "tokens-0.npy").stat().st_size


def test_a_collapse_stops_with_a_reason():
    assert count_alive([0.5, 0.3, 0.2, 0]) == 3
    with pytest.raises(TrainingError, match="1 of 4 are alive"):
        count_alive([0.99, 0.01, 0, 0])
