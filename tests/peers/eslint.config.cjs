module.exports = [
  require('@eslint/js').configs.recommended,
  // JSON escapes control characters, so the peer must match them.
  { languageOptions: { globals: require('globals').node }, rules: { 'no-control-regex': 'off' } },
];
