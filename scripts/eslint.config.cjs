// For the script of a report's page. NODE_PATH says where ESLint's own rules are.
module.exports = [
  require("@eslint/js").configs.recommended,
  { files: ["**/*.js"], languageOptions: { globals: { document: "readonly", window: "readonly" } } },
];
