// TensorFlow.js itself, for test_tfjs_plugin.py.
// usage: node tfjs.js write FOLDER | predict FOLDER | decode FOLDER
const fs = require("fs");
const tf = require("@tensorflow/tfjs-core");
const layers = require("@tensorflow/tfjs-layers");
require("@tensorflow/tfjs-backend-cpu");

const [action, folder] = process.argv.slice(2);
const predict = (model) => model.predict(tf.tensor([[1, 2, 3]])).arraySync();
const described = (tensors) =>
  Object.fromEntries(Object.entries(tensors).map(([key, tensor]) => [key, tensor.arraySync()]));

function artifacts() {
  return tf.io.getModelArtifactsForJSON(JSON.parse(fs.readFileSync(`${folder}/model.json`)), (groups) => {
    const files = groups.flatMap((group) => group.paths).map((path) => fs.readFileSync(`${folder}/${path}`));
    return [tf.io.getWeightSpecs(groups), new Uint8Array(Buffer.concat(files)).buffer];
  });
}

// The files are cut inside an element, as the converter's are after a weight of odd size.
async function store({ weightData, weightSpecs, ...model }) {
  const data = Buffer.from(tf.io.CompositeArrayBuffer.join(weightData));
  const paths = ["group1-shard1of2.bin", "group1-shard2of2.bin"];
  fs.writeFileSync(`${folder}/${paths[0]}`, data.subarray(0, 21));
  fs.writeFileSync(`${folder}/${paths[1]}`, data.subarray(21));
  const weightsManifest = [{ paths, weights: weightSpecs }];
  fs.writeFileSync(`${folder}/model.json`, JSON.stringify({ ...model, weightsManifest }));
  return {};
}

const actions = {
  async write() {
    const dense = (units, more) => layers.layers.dense({ units, biasInitializer: "ones", ...more });
    const model = layers.sequential({ layers: [dense(4, { inputShape: [3] }), dense(2)] });
    await model.save(tf.io.withSaveHandler(store));
    const weights = Object.fromEntries(model.weights.map((each) => [each.originalName, each.read()]));
    return { weights: described(weights), prediction: predict(model) };
  },
  predict: async () => predict(await layers.loadLayersModel(tf.io.fromMemory(await artifacts()))),
  async decode() {
    const { weightData, weightSpecs } = await artifacts();
    return described(tf.io.decodeWeights(weightData, weightSpecs));
  },
};
actions[action]().then((result) => console.log(JSON.stringify(result)));
