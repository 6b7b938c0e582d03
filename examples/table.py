"""Trains on a DataFrame with no tuning, then loads the run and predicts new rows."""

from sklearn.datasets import load_wine

import keras_lbd

wine = load_wine(as_frame=True)
table = wine.data.assign(cultivar=wine.target_names[wine.target])
new_rows = table.sample(20, random_state=0)

run = keras_lbd.train(table.drop(new_rows.index), target="cultivar", epochs=5)
predictions = keras_lbd.load(run.run_id).predict(new_rows)

print(predictions[["cultivar", "prediction", "confidence", "prediction_set"]].head())
print(f"accuracy: {(predictions.prediction == predictions.cultivar).mean():.3f}")
