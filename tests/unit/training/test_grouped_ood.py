import numpy as np

from pipeline.inference.ood import fit_ood_statistics, predict_familiar


def test_images_of_new_groups_are_familiar_although_the_validation_images_share_the_training_groups():
    rng = np.random.default_rng(0)

    def generate_features(group_centers, group_ids):
        return (group_centers[group_ids] + 0.1 * rng.standard_normal((len(group_ids), 200))).astype(np.float32)

    group_centers = rng.standard_normal((240, 200)) + 2
    train_group_ids = np.repeat(np.arange(40), 10)
    val_group_ids = np.repeat(np.arange(40), 3)
    arguments = (
        generate_features(group_centers, train_group_ids),
        ["a"] * len(train_group_ids),
        generate_features(group_centers, val_group_ids),
    )
    new_features = generate_features(group_centers, np.arange(40, 240))
    statistics = fit_ood_statistics(*arguments, train_group_ids, val_group_ids)
    assert np.mean(predict_familiar(statistics, new_features)) > 0.9
    assert not any(predict_familiar(statistics, -new_features))
    assert np.mean(predict_familiar(fit_ood_statistics(*arguments), new_features)) < 0.1
