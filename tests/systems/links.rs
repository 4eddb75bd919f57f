//! Each relative link in the project's Markdown files leads to a file, and to a heading in it.

use std::path::Path;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

fn parse_markdown(markdown: &str) -> Parser<'_> {
    Parser::new_ext(markdown, Options::ENABLE_TABLES)
}

/// Returns the anchor of each heading, as GitHub and GitLab derive it.
fn list_anchors(markdown: &str) -> Vec<String> {
    let (mut anchors, mut text) = (Vec::new(), String::new());
    for event in parse_markdown(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(part) | Event::Code(part) => text += &part,
            Event::End(TagEnd::Heading(_)) => {
                text.retain(|it| it.is_alphanumeric() || " -_".contains(it));
                anchors.push(text.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn list_broken_links(page: &Path) -> Vec<String> {
    let is_resolved = |link: &str| {
        let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if path.is_empty() { page.into() } else { page.with_file_name(path) };
        let has_anchor = |markdown: String| list_anchors(&markdown).iter().any(|it| it == anchor);
        match anchor {
            "" => target.exists(),
            _ => std::fs::read_to_string(target).is_ok_and(has_anchor),
        }
    };
    let markdown = std::fs::read_to_string(page).unwrap();
    let links = parse_markdown(&markdown).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url),
        _ => None,
    });
    links.filter(|link| !link.contains("://") && !is_resolved(link)).map(Into::into).collect()
}

#[test]
fn all_links_resolve() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let arguments = [".", "-name", "target", "-prune", "-o", "-name", "*.md", "-print"];
    let find = std::process::Command::new("find").args(arguments).current_dir(repository).output();
    let pages = String::from_utf8(find.unwrap().stdout).unwrap();
    assert!(pages.contains("./README.md"), "{pages}");
    let mut failures = Vec::new();
    for page in pages.lines() {
        let links = list_broken_links(&repository.join(page));
        failures.extend(links.iter().map(|link| format!("{page}: {link}")));
    }
    assert!(failures.is_empty(), "broken links:\n{}", failures.join("\n"));
}

#[test]
fn a_missing_file_or_heading_is_reported() {
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("page.md");
    let markdown = "# What `--all` covers?\n[a](#what---all-covers) [b](page.md#other) ![c](c.svg)";
    std::fs::write(&page, markdown).unwrap();
    assert_eq!(list_broken_links(&page), ["page.md#other", "c.svg"]);
}
