use serde_json::json;

use crate::rendering::{CHATML, render};

/// Writes a space after the role only before text, and a line break after each image.
const VISION_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{% if m.content is string %} {{ m.content }}{% else %}\
    {% if m.content[0].type == 'text' %} {% endif %}{% for part in m.content %}\
    {{ '<|image_start|><|image_pad|>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>{% endfor %}";

#[test]
fn a_template_gets_image_parts_only_if_it_renders_them() {
    let image = json!({ "type": "image_url", "image_url": "data:," });
    let text = json!({ "type": "text", "text": "<|image_start|><|image_pad|>?" });
    let messages = json!([{ "role": "user", "content": [image, text, image] }]);
    assert_eq!(
        render(VISION_TEMPLATE, messages.clone(), json!({})),
        "user:<__media__>\n<|image_start|><|image_pad|>?<__media__>\n«<|im_end|>»"
    );
    assert!(render(CHATML, messages, json!({})).contains("user\n<__media__><|image_start|><|image_pad|>?<__media__>«"));
}
